data: data/german_credit.csv
label: credit_risk
task: classification
teacher: mlp
max_order: 2
out: runs/german_credit
