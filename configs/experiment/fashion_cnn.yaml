# Three convolutional stages on Fashion-MNIST, with plain SGD.
data:
  name: fashion_mnist
  holdout: 5000
  normalize: standardize
model:
  tf: tf_impl.models:fashion_cnn
  torch: torch_impl.models:fashion_cnn
optimizer:
  name: sgd
  lr: 0.02
train:
  batch_size: 128
  epochs: 10
parity:
  floor: 0.87
