# AlexNet with BatchNorm, on MNIST. Options: model.args.width and model.args.l2.
data:
  name: mnist
model:
  tf: tf_impl.models:alexnet
  torch: torch_impl.models:alexnet
optimizer:
  name: adadelta
  lr: 1.0
  scale_with_workers: true
train:
  batch_size: 32
  epochs: 3
  steps_per_epoch: 1875
  workers_divide: epochs
parity:
  floor: 0.98
