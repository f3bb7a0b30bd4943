"""Building Horovod's last release against today's frameworks."""
