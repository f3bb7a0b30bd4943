# One worker, with all the cores.
layout:
  workers: 1
