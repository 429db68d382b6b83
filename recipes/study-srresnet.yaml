# pcp compare study-srresnet --seeds 5 --padding \
#   zero,pcp,spcp,apcp,apcp:channels=sum,apcp:channels=sum:differentiable=true,replicate,linear
#
# Get the data with `pcp data prepare study-srresnet`.
description: A narrow SRResNet, scored on non-overlapping patches, for comparing strategies.
task: {name: super_resolution, scale: 2, patch: 16, tiling: patches, loss: l1}
model:
  name: srresnet
  arguments: {channels: 24, blocks: 4, outer_kernel: 3, tail_channels: 16, batch_norm: false, image_skip: true}
padding: zero
data:
  train: {path: coco, limit: 40}
  validation: 4
  test: {BSD100: BSD100, Set14: Set14, Set5: Set5}
augment: {flip: true, rotate: true}
optimizer: {lr: 1e-3, beta2: 0.99}
schedule: {steps: 4000, batch_size: 8, decay: linear, warmup: 0.02, validations: 4}
metrics: [psnr, mse, mse_border, mse_inside, ssim, fsim, uiq, issm]
seed: 0
