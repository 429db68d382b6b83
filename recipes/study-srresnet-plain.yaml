# pcp compare study-srresnet-plain --padding zero,pcp,apcp,apcp:channels=sum
#
# Get the data with `pcp data prepare study-srresnet-plain`.
description: SRResNet with 9×9 outer filters, batch norm and no image skip, for comparing strategies.
task: {name: super_resolution, scale: 2, patch: 16, tiling: patches, loss: l1}
model: {name: srresnet, arguments: {channels: 16}}
padding: zero
data:
  train: {path: coco, limit: 40}
  validation: 4
  test: {BSD100: BSD100}
augment: {flip: true, rotate: true}
optimizer: {lr: 2e-3, beta2: 0.99}
schedule: {steps: 10000, batch_size: 8, decay: linear, warmup: 0.02, validations: 4}
metrics: [psnr, mse_border, mse_inside, ssim]
seed: 0
