# pcp compare study-unet --seeds 5 --padding zero,pcp,spcp,apcp
#
# Get the data with `pcp data prepare study-unet --source PATH`.
description: U-Net on lung slices at half size, for comparing strategies.
task: {name: segmentation, size: 128, crop: 96, channels: 1}
model: unet
padding: zero
data:
  train: {path: lungs/2d_images, masks: lungs/2d_masks}
  validation: 27
  test: 27
  value_range: [-1024, 1024]  # Hounsfield units, so that air is 0
augment: {flip: true, zoom: 0.8}
optimizer: {lr: 3e-3, beta2: 0.99}
schedule: {steps: 2500, batch_size: 4, validations: 5}
metrics: [dice, cross_entropy]
seed: 0
