# pcp run densenet
#
# Get the data with `pcp data prepare densenet`.
description: Roses against sunflowers with DenseNet-121 from scratch.
task: {name: classification, size: 64}
model: densenet-121
padding: apcp
data:
  train: flowers
  classes: [roses, sunflowers]
  validation: 0.1
  test: 0.2
augment: {flip: true, zoom: 0.5}
optimizer: {lr: 1e-3, weight_decay: 0.05}
schedule: {steps: 300, batch_size: 32, warmup: 0.1}
metrics: [accuracy, cross_entropy, auroc, confusion_matrix, roc]
seed: 0
