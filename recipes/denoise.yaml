# pcp run denoise
description: A small DnCNN that removes Gaussian noise from bundled photos.
task: {name: restoration, noise: 25, patch: 24, loss: mse}
model:
  name: dncnn
  arguments: {width: 24, depth: 5}
padding: apcp
data: {train: sample-photos, validation: 1, test: 2}
augment: {flip: true, rotate: true}
optimizer: {lr: 1e-2, beta2: 0.99}
schedule: {steps: 800, batch_size: 8, validations: 4}
metrics: [psnr, ssim, mse_border, mse_inside]
