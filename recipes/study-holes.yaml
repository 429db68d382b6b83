# pcp compare study-holes --arm 'zero-filled task.masked=false' \
#   --arm 'pcp padding=pcp' --arm 'spcp padding=spcp' --arm 'apcp padding=apcp'
#
# Get the data with `pcp data prepare study-holes --source PATH`.
description: U-Net on lung slices of which a quarter is missing, for comparing masks with zeros.
task: {name: segmentation, size: 64, channels: 1, loss: cross_entropy+dice, holes: 0.25}
model: unet
padding: zero
data:
  train: {path: lungs/2d_images, masks: lungs/2d_masks}
  validation: 27
  test: 27
  value_range: [-1024, 1024]  # Hounsfield units, so that air is 0
augment: {flip: true, zoom: 0.8}
optimizer: {lr: 3e-3, beta2: 0.99}
schedule: {steps: 600, batch_size: 4, validations: 3}
metrics: [dice, cross_entropy]
seed: 0
