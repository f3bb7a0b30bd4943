# alexnet at an eighth of its width.
base: alexnet
model:
  tf: tf_impl.models:alexnet_small
  torch: torch_impl.models:alexnet_small
parity:
  floor: 0.98
