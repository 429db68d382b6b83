# pcp run srresnet
#
# Get the data with `pcp data prepare srresnet`.
# Add task.tiling=patches to score on non-overlapping patches, as the paper does.
description: Patch-based ×2 super-resolution, after Ullah and Song 2024.
task: {name: super_resolution, scale: 2, patch: 16, tiling: whole, loss: l1, flat_fraction: 0.125}
model:
  name: srresnet
  # A lighter head and tail than Ledig et al.'s, no batch norm, and a skip from the input,
  # so that it trains on a CPU.
  arguments: {channels: 64, blocks: 4, outer_kernel: 3, tail_channels: 16, batch_norm: false, image_skip: true}
padding: apcp
data:
  train: {path: coco, limit: 40}
  validation: 4
  test: {Set5: Set5, Set14: Set14, BSD100: BSD100}
augment: {flip: true, rotate: true}
optimizer: {lr: 1e-3, beta2: 0.99}
schedule: {steps: 19000, batch_size: 8, decay: linear, warmup: 0.02}
metrics: [psnr, mse, mse_border, mse_inside, ssim, fsim, uiq, issm]
seed: 0
