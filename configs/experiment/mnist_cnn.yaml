# A small convolutional network on MNIST, with Horovod's rate scaling and warm-up.
data:
  name: mnist
model:
  tf: tf_impl.models:mnist_cnn
  torch: torch_impl.models:mnist_cnn
optimizer:
  name: adam
  lr: 0.001
  scale_with_workers: true
  warmup_epochs: 3
train:
  batch_size: 128
  epochs: 24
  steps_per_epoch: 500
  workers_divide: steps
parity:
  floor: 0.99
