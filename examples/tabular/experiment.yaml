name: tabular
data:
  path: table.csv
  label: target
  normalize: standardize
model:
  tf: keras_model.py:build
  torch: torch_model.py:build
optimizer:
  tf: keras_model.py:optimizer
  torch: torch_model.py:optimizer
loss:
  tf: keras_model.py:loss
  torch: torch_model.py:loss
train:
  batch_size: 32
  epochs: 20
