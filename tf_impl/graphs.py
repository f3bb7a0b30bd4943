"""Compiling a function as Keras's own layers are compiled."""

from functools import partial

import tensorflow as tf

# Keras 3 does not let AutoGraph into a layer, so it would rewrite only our own code, and slowly.
compiled = partial(tf.function, autograph=False)
