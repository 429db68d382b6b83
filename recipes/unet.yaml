# pcp run unet
#
# Get the data with `pcp data prepare unet --source PATH`.
description: Lung segmentation in CT slices, after Ullah and Song 2024.
task:
  name: segmentation
  size: 256
  crop: 160
  channels: 1
  loss: cross_entropy+dice
  mean: [0.06]  # between air and lung, which the first layer must tell apart
  std: [0.1]
model: unet
padding: apcp
data:
  train: {path: lungs/2d_images, masks: lungs/2d_masks}
  validation: 27
  test: 27
  value_range: [-1024, 1024]  # Hounsfield units, so that air is 0
augment: {flip: true, zoom: 0.8}
optimizer: {lr: 3e-3, beta2: 0.99, ema_decay: 0.995}
schedule: {steps: 3000, batch_size: 3}
metrics: [dice, iou, cross_entropy]
seed: 0
