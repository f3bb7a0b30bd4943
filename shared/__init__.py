"""All that makes two runs identical. No framework and no Horovod is imported here."""
