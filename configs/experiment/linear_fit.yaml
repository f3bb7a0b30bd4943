# y = 2x + 10 with noise, for the parameter servers. Its usual layout is layout=cluster.
data:
  name: linear_fit
  task: regression
model:
  tf: tf_impl.models:line
  torch: torch_impl.models:line
  init: normal
optimizer:
  name: sgd
  lr: 3e-5
train:
  batch_size: 1
  epochs: 10
  steps_per_epoch: 100000
  checkpoint_seconds: 60
  log_weights_every: 1000
layout:
  device: cpu
