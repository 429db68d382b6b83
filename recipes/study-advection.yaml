# pcp compare study-advection --padding zero,pcp,apcp,circular
description: Forecasts a periodic advection-diffusion field, where padding matters. No download.
task: {name: forecasting, training_steps: 4, scored_steps: 32}
model: {name: dncnn, arguments: {width: 16, depth: 3, batch_norm: false}}
padding: zero
data:
  train: generated:advection-diffusion
  validation: 32
  test: 32
optimizer: {lr: 1e-2, beta2: 0.99, clip_norm: 1}
schedule: {steps: 1000, batch_size: 4, validations: 2}
metrics: [rmse, rmse_border, rmse_inside]
seed: 0
