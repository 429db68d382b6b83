# pcp compare study-walls --padding zero/circular,symmetric/circular,odd_reflect/circular,circular
description: As study-advection, in a channel with insulating walls at the top and bottom.
task: {name: forecasting, training_steps: 4, scored_steps: 32}
model: {name: dncnn, arguments: {width: 16, depth: 3, batch_norm: false}}
padding: zero/circular
data:
  train: {path: "generated:advection-diffusion", arguments: {walls: true, velocity: [0, 0.5]}}
  validation: 32
  test: 32
optimizer: {lr: 1e-2, beta2: 0.99, clip_norm: 1}
schedule: {steps: 1000, batch_size: 4, validations: 2}
metrics: [rmse, rmse_border, rmse_inside]
seed: 0
