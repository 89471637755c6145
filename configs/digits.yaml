# The trainer makes these images itself, from the digits that ship with scikit-learn.
data: digits
encoder: cnn
schedule: sequential
steps: 1000
head_steps: 1000
out: runs/digits
