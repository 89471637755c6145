data: data/abalone.csv
label: rings
task: regression
teacher: mlp
max_order: 2
out: runs/abalone
