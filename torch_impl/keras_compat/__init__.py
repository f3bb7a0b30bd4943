"""What a written port may need where PyTorch has no exact match for Keras.

`twinrun port` copies single definitions from here, from `layers` and from `optimizers` into the
port's `keras_compat.py`. So their names are unique across those files, and they import only
PyTorch, NumPy and the standard library.
"""
