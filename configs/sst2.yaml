data: data/sst2.csv
text: sentence
label: label
classes: [negative, positive]
model: distilbert/distilbert-base-uncased
steps: 430
examples:
  - the movie is not bad
  - there is no fun here
out: runs/sst2
