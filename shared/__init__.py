"""The code that both sides and the commands use. It imports no framework and no Horovod."""
