data: data/california_housing.csv
label: median_house_value
task: regression
teacher: mlp
max_order: 2
out: runs/california
