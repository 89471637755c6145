# The trainers make these ten tables themselves.
data: F1-F10
label: y
task: regression
teacher: mlp
max_order: 3
steps: 6000
nim:
  steps: 3000
out: runs/f1_f10
