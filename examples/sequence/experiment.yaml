name: sequence
data:
  path: sequences.npz
model:
  tf: keras_model.py:build
  torch: torch_model.py:Classifier
optimizer:
  tf: keras_model.py:optimizer
  torch: torch_model.py:optimizer
train:
  batch_size: 32
  epochs: 5
