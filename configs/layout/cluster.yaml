# One parameter server and three workers, for tf_ps and torch_ps.
layout:
  servers: 1
  workers: 3
