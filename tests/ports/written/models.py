"""Keras models for `twinrun port` with code of their own, and recipes for a plain model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import losses, ops, optimizers
from keras.optimizers import schedules


def compiled(model, loss="mse", optimizer=None, **arguments):
    model.compile(optimizer or optimizers.Adam(0.01, epsilon=1e-3), loss, **arguments)
    return model


class Block(L.Layer):
    def __init__(self, width, scale):
        super().__init__()
        self.scale = scale
        self.attention = L.MultiHeadAttention(2, 3)
        self.mlp = keras.Sequential([L.Dense(width, "gelu"), L.Dense(4)])
        self.norm = L.LayerNormalization()

    def call(self, x, keep):
        x = x + self.scale * self.attention(x, x, attention_mask=keep[:, None])
        return self.norm(x + self.mlp(x))


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.tokens = L.Embedding(11, 4)
        self.start = self.add_weight((1, 1, 4), "random_normal")
        self.blocks = [Block(5, 0.5), Block(5, 0.5), Block(7, 0.25)]

    def call(self, ids):
        angles = np.arange(7)[:, None] / np.array([1, 3, 9, 27])
        start = ops.tile(self.start, (ops.shape(ids)[0], 1, 1))
        x = ops.concatenate([start, self.tokens(ids)], 1) + np.sin(angles)
        keep = ops.pad(ids, ((0, 0), (1, 0)), constant_values=1) > 0
        for block in self.blocks:
            x = block(x, keep)
        return ops.matmul(x[:, 1:], ops.transpose(self.tokens.embeddings))


def transformer():
    ids = keras.Input((6,), dtype="int32")
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=0)
    return compiled(keras.Model(ids, Transformer()(ids)), loss)


def resnet():
    x = images = keras.Input((6, 6, 3))
    x = L.Conv2D(4, 3, padding="same", name="stem")(x)
    for index in range(3):
        y = x
        for part in "ab":
            y = L.Conv2D(4, 3, padding="same", name=f"stage1_block{index}_conv_{part}")(y)
            y = L.BatchNormalization(name=f"stage1_block{index}_bn_{part}")(y)
        x = L.ReLU(name=f"stage1_block{index}_out")(x + y)
    outputs = L.Dense(3, "softmax", name="head")(L.GlobalAveragePooling2D(name="pool")(x))
    model = keras.Model(images, outputs, name="small_resnet")
    return compiled(model, "sparse_categorical_crossentropy", optimizers.SGD(0.05, 0.9))


def fine_tuning():
    base = keras.Sequential([L.Conv2D(3, 2), L.BatchNormalization(), L.Dropout(0.5)], name="base")
    base.trainable = False
    images = keras.Input((4, 4, 3))
    x = L.Dense(1, "sigmoid")(L.Flatten()(base(images, training=False)))
    return compiled(keras.Model(images, x), "binary_crossentropy")


def several():
    inputs = {"image": keras.Input((4, 5, 3)), "user id": keras.Input((), dtype="int32")}
    maps = L.Conv2D(3, 1)(inputs["image"]) + L.Embedding(7, 3)(inputs["user id"])[:, None, None]
    outputs = {"labels": L.Softmax()(maps), "score": L.Dense(1)(L.Flatten()(maps))}
    loss = {"labels": "sparse_categorical_crossentropy", "score": "huber"}
    return compiled(keras.Model(inputs, outputs), loss, loss_weights={"labels": 1, "score": 0.3})


def channels_first():
    layers = L.Permute((2, 1)), L.Dense(3), L.GlobalAveragePooling1D("channels_first")
    return compiled(keras.Sequential([keras.Input((4, 5)), *layers]))


class InTensorFlow(L.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((2, 2, shape[-1], 8), "he_normal")
        self.cell = L.GRUCell(2)

    def call(self, x):
        x = tf.nn.depth_to_space(tf.nn.conv2d(x, self.kernel, 2, "SAME"), 2)
        x = tf.nn.max_pool2d(tf.nn.swish(x), 2, 1, "VALID")
        steps = tf.reshape(x, (tf.shape(x)[0], 3, -1))
        state = [tf.zeros((tf.shape(x)[0], 2), x.dtype)]
        for step in tf.unstack(tf.ensure_shape(steps, (None, 3, 6)), axis=1):
            output, state = self.cell(step, state)
        return tf.nn.l2_normalize(output, -1) * tf.stop_gradient(tf.reduce_max(x, (1, 2)))


def in_tensorflow():
    return compiled(keras.Sequential([keras.Input((3, 4, 2)), InTensorFlow()]))


class Sampling(L.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean, log_variance, training=False):
        self.add_loss(-0.5 * ops.mean(1 + log_variance - mean**2 - ops.exp(log_variance)))
        if not training:
            return mean
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds, dtype=mean.dtype)
        return mean + ops.exp(log_variance / 2) * noise


def vae():
    x = keras.Input((5,))
    z = Sampling()(L.Dense(2, name="mean")(x), L.Dense(2, name="log_variance")(x))
    return compiled(keras.Model(x, L.Dense(5)(z)))


class Warmup(schedules.LearningRateSchedule):
    def __call__(self, step):
        step = ops.cast(step + 1, "float32")
        return 0.1 * ops.minimum(ops.rsqrt(step), step * 4**-1.5)

    def get_config(self):
        return {}


def pinball(y_true, y_pred):
    error = y_true - y_pred
    return ops.mean(ops.maximum(0.9 * error, -0.1 * error), -1)


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(schedules.ExponentialDecay(0.1, 2, 0.5, True), 0.9, True),
    "adamw": lambda: optimizers.AdamW(schedules.CosineDecay(0.01, 3, 0.1, "", 0.1, 2), 0.5),
    "adamax": lambda: optimizers.Adamax(schedules.InverseTimeDecay(0.1, 2, 0.5), clipnorm=0.1),
    "nadam": lambda: optimizers.Nadam(schedules.PolynomialDecay(0.1, 2, 0.01, 2, True)),
    "adagrad": lambda: optimizers.Adagrad(schedules.PiecewiseConstantDecay([1], [0.1, 0.5])),
    "adadelta": lambda: optimizers.Adadelta(schedules.CosineDecayRestarts(9.0, 1.5, 2, 0.5)),
    "rmsprop": lambda: optimizers.RMSprop(Warmup(), momentum=0.5, global_clipnorm=0.1),
    "lion": lambda: optimizers.Lion(0.01, weight_decay=0.5),
    "lamb": lambda: optimizers.Lamb(0.05),
    "ftrl": lambda: optimizers.Ftrl(0.1, -0.4, 0.2, 0.001, 0.1, 0.1, 0.1),
    "adafactor": lambda: optimizers.Adafactor(0.1),
    "muon": lambda: optimizers.Muon(0.05, exclude_layers=["last"]),
    "schedule_free": lambda: optimizers.ScheduleFreeAdamW(0.05, warmup_steps=2, weight_decay=0.1),
}
LOSSES = {
    "sparse": ("softmax", lambda: losses.SparseCategoricalCrossentropy(label_smoothing=0.1)),
    "categorical": (None, lambda: losses.CategoricalCrossentropy(True, 0.1)),
    "categorical_clipped": ("sigmoid", lambda: losses.CategoricalCrossentropy(reduction="sum")),
    "binary": (None, lambda: losses.BinaryCrossentropy(True, 0.1)),
    "binary_focal": ("sigmoid", lambda: losses.BinaryFocalCrossentropy(True)),
    "categorical_focal": ("softmax", lambda: losses.CategoricalFocalCrossentropy([0.2, 1, 2])),
    "sparse_focal": (None, lambda: losses.SparseCategoricalFocalCrossentropy(from_logits=True)),
    "mae": (None, losses.MeanAbsoluteError),
    "mape": (None, losses.MeanAbsolutePercentageError),
    "msle": ("softplus", losses.MeanSquaredLogarithmicError),
    "huber": (None, lambda: losses.Huber(0.3, "sum")),
    "log_cosh": (None, losses.LogCosh),
    "poisson": ("softplus", losses.Poisson),
    "kl": ("softmax", losses.KLDivergence),
    "cosine": (None, losses.CosineSimilarity),
    "hinge": (None, losses.Hinge),
    "squared_hinge": (None, losses.SquaredHinge),
    "categorical_hinge": (None, losses.CategoricalHinge),
    "dice": ("sigmoid", losses.Dice),
    "tversky": ("sigmoid", lambda: losses.Tversky(0.3, 0.7, axis=1)),
    "custom": (None, lambda: pinball),
}


def every_loss():
    x = keras.Input((4,))
    outputs = [L.Dense(3, activation, name=name)(x) for name, (activation, _) in LOSSES.items()]
    return compiled(keras.Model(x, outputs), [make() for _, make in LOSSES.values()])


def with_optimizer(optimizer):
    layers = L.Embedding(9, 3), L.Conv1D(2, 2), L.Flatten(), L.Dense(4), L.Dense(2, name="last")
    if optimizer.weight_decay:
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    return compiled(model, optimizer=optimizer)


WHOLE_TENSORS = {
    "reshaped_clipnorm": lambda: optimizers.SGD(0.5, clipnorm=0.01),
    "reshaped_lamb": lambda: optimizers.Lamb(0.05),
    "reshaped_adafactor": lambda: optimizers.Adafactor(0.1),
    "reshaped_muon": lambda: optimizers.Muon(0.05, weight_decay=0.5),
}


def with_reshaped_weights(optimizer):
    """Its tensors have other axes in PyTorch, or are split in two."""
    random = {"bias_initializer": keras.initializers.RandomNormal(stddev=0.5)}
    x = keras.Input((5, 5, 3))
    y = L.LayerNormalization((1, 2, 3))(L.DepthwiseConv2D(2, depth_multiplier=2)(x))
    y = L.PReLU("ones", shared_axes=[1])(L.Reshape((4, 24))(y))
    y = L.Bidirectional(L.GRU(3, return_sequences=True, **random))(y)
    y = L.EinsumDense("abc,cde->abde", (4, 2, 3), bias_axes="de", **random)(y)
    y = L.Reshape((4, 6))(y)
    # A key's bias has no gradient but rounding, which these optimizers would scale up.
    y = L.MultiHeadAttention(2, 3, use_bias=False)(y, y)
    return compiled(keras.Model(x, L.Dense(2)(L.Flatten()(y))), optimizer=optimizer)


def reordered():
    """Its regularizers and constraints tell a kernel's rows and columns apart."""

    def ramp(weight):
        return np.linspace(0, 1, np.prod(weight.shape), dtype="float32").reshape(weight.shape)

    def penalty(weight):
        return ops.sum(ops.square(weight * ramp(weight)))

    def limit(weight):
        return ops.minimum(weight, 0.3 * ramp(weight))

    both = {"kernel_regularizer": penalty, "kernel_constraint": limit}
    x = keras.Input((4, 5, 3))
    y = L.Reshape((2, 3))(L.Dense(6, **both)(L.Flatten()(L.Conv2D(2, 2)(x))))
    y = L.GRU(2, reset_after=False, bias_constraint=limit, **both)(y)
    return compiled(keras.Model(x, y))


def __getattr__(name):
    if name in WHOLE_TENSORS:
        return lambda: with_reshaped_weights(WHOLE_TENSORS[name]())
    if name not in OPTIMIZERS:
        raise AttributeError(name)
    return lambda: with_optimizer(OPTIMIZERS[name]())


class Gate(L.Layer):
    def call(self, x):
        if ops.mean(x) > 0:  # control flow
            return x
        return -x

    def compute_output_shape(self, shape):
        return shape


def with_holes():
    spectrum = L.Lambda(lambda x: ops.rfft(x)[0], (3,), name="spectrum")  # unknown operation
    layers = L.Dense(4, name="first"), Gate(name="gate"), spectrum
    last = L.Dense(2, lora_rank=1, name="adapted")
    return compiled(keras.Sequential([keras.Input((5,)), *layers, last, L.Dense(2, name="last")]))


class Unseen(L.Layer):
    """Does what a few steps of a check may not show."""

    def build(self, shape):
        self.dense = L.Dense(3)
        self.dense.build(shape)

    def call(self, x):
        self.dense.kernel.assign(ops.clip(self.dense.kernel, -9, 9))
        rounded = ops.cast(ops.cast(self.dense(x), "float16"), x.dtype)
        return rounded + keras.random.normal((3,), seed=1)


def with_quiet_holes():
    recurrent = L.Bidirectional(L.GRU(2, activity_regularizer="l2", bias_constraint="max_norm"))
    return compiled(keras.Sequential([keras.Input((4, 2)), recurrent, Unseen()]))


def saturated():
    """Keras finds the logits even behind TensorFlow's own sigmoid."""
    sure = L.Dense(2, bias_initializer=keras.initializers.Constant([30, 0]))
    model = keras.Sequential([keras.Input((4,)), sure, L.Lambda(tf.sigmoid)])
    return compiled(model, "binary_crossentropy")


class Pooled(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = L.Dense(3)
        self.prior = tf.ones((1, 4))

    def call(self, x):
        steps = ops.cast(ops.shape(x)[1], x.dtype)
        return ops.sum(self.dense(x), 1) / ops.sqrt(steps) + self.dense(self.prior)


def awkward_names():
    y = x = keras.Input((3,), name="lambda")
    for name in ("class", "train", "forward", "self", "7", "Dense", "dense", "a.b-c", "mask"):
        y = L.Dense(3, name=name)(y)
    return compiled(keras.Model({"lambda": x}, {"if": y}, name="Path"))
