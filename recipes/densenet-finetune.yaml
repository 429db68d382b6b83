# pcp run densenet-finetune
#
# Get the data with `pcp data prepare densenet-finetune`.
description: All five flowers with DenseNet-121 from ImageNet weights.
task: {name: classification, size: 160, label_smoothing: 0.1}
model: densenet-121.tv_in1k
padding: apcp
data:
  train: flowers
  validation: 0.1
  test: 0.2
augment: {flip: true, zoom: 0.6}
optimizer: {lr: 1.5e-4, weight_decay: 0.05}
schedule: {steps: 450, batch_size: 16, warmup: 0.1, validations: 3}
metrics: [accuracy, cross_entropy, auroc, confusion_matrix, roc]
seed: 0
