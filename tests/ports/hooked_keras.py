"""Keras models that clip, accumulate, constrain and average, for the ports in `hooked_lit`."""

import sys
from functools import partial

import judged_keras
import keras
import numpy as np
import tensorflow as tf
from keras import constraints, optimizers


def sgd(rate=0.05, kind=keras.Sequential, constraint=None, **options):
    optimizer = optimizers.SGD(rate, momentum=0.9, **options)
    return judged_keras.compiled(optimizer, kind=kind, kernel_constraint=constraint)


class ClippingStep(keras.Sequential):
    limit = 0.1

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        gradients, _ = tf.clip_by_global_norm(
            tape.gradient(loss, self.trainable_weights), self.limit
        )
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


class SeldomClippingStep(ClippingStep):
    limit = 10.0


def scheduled():
    return sgd(optimizers.schedules.ExponentialDecay(0.05, 1, 0.9), gradient_accumulation_steps=3)


def averaging():
    model = sgd(use_ema=True, ema_momentum=0.8)
    model.set_weights([np.sin(np.arange(w.size)).reshape(w.shape) for w in model.get_weights()])
    return model


by_norm, by_value = partial(sgd, global_clipnorm=0.1), partial(sgd, clipvalue=0.01)
clipping_step = partial(sgd, kind=ClippingStep)
seldom_clipping_step = partial(sgd, kind=SeldomClippingStep)
accumulating = partial(by_norm, gradient_accumulation_steps=3)
max_norm = partial(sgd, constraint=constraints.MaxNorm(3.0))
tight_max_norm = partial(sgd, constraint=constraints.MaxNorm(0.9))
non_negative = partial(sgd, constraint=constraints.NonNeg())


if __name__ == "__main__":  # Replaces a file of samples with what plain `fit` makes of them.
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    given, fitted = dict(np.load(sys.argv[1])), averaging()
    fitted.fit(given["x"], given["y"], int(given["batch_size"]), shuffle=False, verbose=0)
    np.savez(sys.argv[1], head=fitted.layers[-1].kernel.numpy())
