# Two workers on this host, with a core each.
layout:
  workers: 2
  threads: 1
