# CelebA (Liu, Luo, Wang and Tang, 2015) is for non-commercial research. Get it from its authors.
data: data/celeba/attributes.csv
images: data/celeba/images
label: Smiling
size: [218, 178]
encoder: microsoft/resnet-18
frozen: true
schedule: sequential
steps: 400
learning_rate: 0.0003
head_steps: 200
out: runs/celeba
