# mnist_cnn for a few seconds, on the sample of real digits that ships in the package.
base: mnist_cnn
data:
  name: mnist_sample
train:
  epochs: 3
  steps_per_epoch: null
  workers_divide: nothing
parity:
  floor: 0.93
