# pcp compare study-densenet --seeds 5 --padding zero,pcp,spcp,apcp
#
# Get the data with `pcp data prepare study-densenet`.
description: DenseNet-121 at half width on roses against sunflowers, for comparing strategies.
task: {name: classification, size: 64}
model: {name: densenet-121, arguments: {growth: 16}}
padding: zero
data:
  train: flowers
  classes: [roses, sunflowers]
  validation: 0.1
  test: 0.2
augment: {flip: true, zoom: 0.5}
optimizer: {lr: 3e-4, weight_decay: 0.05}
schedule: {steps: 300, batch_size: 32, warmup: 0.1, validations: 4}
metrics: [accuracy, cross_entropy, auroc, confusion_matrix, roc]
seed: 0
