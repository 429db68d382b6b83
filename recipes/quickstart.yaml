# pcp run quickstart
description: A small super-resolution model on bundled photos, in about a minute.
task: {name: super_resolution, scale: 2, patch: 16}
model:
  name: srresnet
  arguments: {channels: 24, blocks: 2, outer_kernel: 3, tail_channels: 8, batch_norm: false, image_skip: true}
padding: apcp
data: {train: sample-photos, validation: 1, test: 2}
augment: {flip: true, rotate: true}
optimizer: {lr: 4e-3, beta2: 0.99}
schedule: {steps: 1500, batch_size: 16, validations: 5}
metrics: [psnr, ssim]
