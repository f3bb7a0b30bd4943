"""The Keras side of the tests of what a verdict covers. Each model serves many ports."""

from functools import partial

import keras
import numpy as np
import pretrained
from keras import layers, losses, ops, optimizers
from keras.optimizers import schedules


def mlp(*middle, outputs=3, kind=keras.Sequential, **options):
    hidden = layers.Dense(8, **{"activation": "relu", "name": "hidden"} | options)
    return kind([keras.Input((6,)), hidden, *middle, layers.Dense(outputs, name="head")])


one_output = partial(mlp, outputs=1)


def compiled(optimizer=None, loss=None, **options):
    model = mlp(**options)
    model.compile(
        optimizer or optimizers.RMSprop(0.02, rho=0.8),
        loss or losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


def smoothed():
    return compiled(loss=losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2))


def saving(folder):
    model = smoothed()
    for suffix in ("keras", "h5"):
        model.save(f"{folder}/model.{suffix}")
    return model


def scheduled():
    return compiled(optimizers.SGD(schedules.ExponentialDecay(0.1, 1, 0.5), momentum=0.9))


def biases_undecayed():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return compiled(optimizer)


def huber():
    return compiled(loss=losses.Huber(delta=0.3), outputs=1)


def lion():
    return compiled(optimizers.Lion())


def custom_loss():
    def squared_entropy(labels, logits):
        return losses.sparse_categorical_crossentropy(labels, logits, from_logits=True) ** 2

    return compiled(loss=squared_entropy)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


class OwnLoss(keras.Sequential):
    def compute_loss(self, *arguments, **keywords):
        return 3 * super().compute_loss(*arguments, **keywords)


own_step, own_loss = partial(compiled, kind=OwnStep), partial(compiled, kind=OwnLoss)


def table(**options):
    embedding = layers.Embedding(20, 4, name="words", **options)
    pooled = [embedding, layers.GlobalAveragePooling1D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((12,), dtype="int32"), *pooled])


def frozen_table():
    model = table(trainable=False)
    model.layers[0].set_weights([pretrained.TABLE])
    return model


def frozen_norm():
    model = mlp(norm := layers.BatchNormalization(trainable=False))
    norm.set_weights([np.ones(8), np.zeros(8), pretrained.MEAN, pretrained.VARIANCE])
    return model


def loaded():
    parts = layers.Conv2D(2, 2, activation="tanh"), layers.Flatten(), layers.Dense(3)
    model = keras.Sequential([keras.Input((5, 6, 3)), *parts])
    model.set_weights([*pretrained.CONVOLUTION, *pretrained.HEAD])
    return model


def dropped():
    return mlp(layers.Dropout(0.4))


def two_grus():
    parts = layers.GRU(3, return_sequences=True), layers.Dropout(0.4), layers.GRU(3)
    return keras.Sequential([keras.Input((5, 4)), *parts, layers.Dense(3)])


def gru(**options):
    return keras.Sequential([keras.Input((5, 4)), layers.GRU(3, **options), layers.Dense(3)])


gru_dropout, gru_recurrent_dropout = partial(gru, dropout=0.4), partial(gru, recurrent_dropout=0.4)


def attention(rate=0.25):
    inputs = keras.Input((5, 4))
    query, key, value = (layers.Dense(4, use_bias=False)(inputs) for _ in range(3))
    weights = ops.softmax(ops.matmul(query, ops.swapaxes(key, 1, 2)) / 2)
    mixed = ops.matmul(layers.Dropout(rate)(weights) if rate else weights, value)
    return keras.Model(inputs, layers.Dense(3)(ops.mean(mixed, axis=1)))


attention_without_dropout = partial(attention, 0)


def in_policy(policy):
    keras.config.set_dtype_policy(policy)
    return mlp()


mixed, bfloat16 = partial(in_policy, "mixed_bfloat16"), partial(in_policy, "bfloat16")
capped = partial(mlp, activation="relu6")
constrained = partial(mlp, kernel_constraint=keras.constraints.MaxNorm(0.5))


def rescaled():
    stem = layers.Rescaling(1 / 127.5, -1), layers.Conv2D(3, 1, use_bias=False)
    head = layers.BatchNormalization(), layers.GlobalMaxPooling2D()
    return keras.Sequential([keras.Input((6, 6, 3)), *stem, *head])


def normalized():
    scaling = layers.Normalization(mean=0.5, variance=4.0)
    parts = scaling, layers.Dense(8, activation="relu"), layers.Dense(1, activation="sigmoid")
    return keras.Sequential([keras.Input((6,)), *parts])


def penalized():
    dense = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.05))
    return keras.Sequential([keras.Input((6,)), dense])


def recolouring():
    return keras.Sequential([keras.Input((5, 6, 3)), layers.Conv2D(3, 1)])


sgd = partial(optimizers.SGD, 0.05)
clipped_norm, clipped_values = partial(sgd, clipnorm=1e6), partial(sgd, clipvalue=0.01)
amsgrad = partial(optimizers.Adam, amsgrad=True)
absolute_error = losses.MeanAbsoluteError


def late_drop():
    return optimizers.SGD(schedules.PiecewiseConstantDecay([31_999], [0.05, 0.005]))


def loss_scaled():
    return optimizers.LossScaleOptimizer(sgd())


def hinge():
    return lambda labels, scores: ops.relu(1 - (2 * labels - 1) * scores)


def noam():
    class Noam(schedules.LearningRateSchedule):
        def __call__(self, step):
            count = ops.cast(step + 1, "float64")
            return 0.3 * ops.minimum(count**-0.5, count * 8**-1.5)

    return optimizers.SGD(Noam())


def restarts():
    return optimizers.SGD(schedules.CosineDecayRestarts(0.1, 10))


def cosine():
    return optimizers.SGD(schedules.CosineDecay(0.05, 45))


def rate_function():
    return optimizers.SGD(lambda: 0.05)


decaying = partial(sgd, weight_decay=0.01)
saturating = partial(mlp, activation="tanh", outputs=1)


def clipped_from_zero():
    return mlp(layers.Lambda(lambda x: ops.clip(x, 0, 6)), activation=None)


def identity():
    return mlp(layers.Dense(8, kernel_initializer="identity"))


def float32_head():
    hidden = layers.Dense(8, activation="relu", dtype="mixed_bfloat16")
    return keras.Sequential([keras.Input((6,)), hidden, layers.Dense(3, dtype="float32")])


def offset():
    head = layers.Dense(1, bias_initializer=keras.initializers.Constant(200))
    return keras.Sequential([keras.Input((6,)), layers.Dense(8, activation="relu"), head])


def branches(rate=0.0):
    inputs = keras.Input((6,))
    joined = layers.Concatenate()([layers.Dense(4, activation=a)(inputs) for a in ("relu", "tanh")])
    return keras.Model(inputs, layers.Dense(3)(layers.Dropout(rate)(joined)))


branches_dropped = partial(branches, 0.4)


def several_dropouts():
    hidden, head = layers.Dense(8)(inputs := keras.Input((6,))), layers.Dense(3)
    return keras.Model(inputs, sum(head(layers.Dropout(rate)(hidden)) for rate in (0.1, 0.5)))


def stopped_table():
    model = table()
    model.layers[0].set_weights([pretrained.TABLE])
    words, *rest = model.layers
    return keras.Sequential([keras.Input((12,)), words, layers.Lambda(ops.stop_gradient), *rest])


def masked_steps():
    words = layers.Embedding(20, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((12,), dtype="int32"), words, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def shy():
    """Its scores start inside a hinge's margin."""
    return one_output(kernel_initializer=keras.initializers.RandomNormal(stddev=0.01))


def batch_norm():
    return mlp(layers.BatchNormalization())


def self_attention():
    mixed = layers.MultiHeadAttention(2, 2)(inputs := keras.Input((5, 4)), inputs)
    return keras.Model(inputs, layers.Dense(3)(layers.GRU(3)(mixed)))


def stochastic_depth():
    hidden = layers.Dense(8)(inputs := keras.Input((6,)))
    branch = layers.Dropout(0.3, noise_shape=(None, 1))(layers.Dense(8)(hidden))
    return keras.Model(inputs, layers.Dense(3)(hidden + branch))


def many_labels():
    model = keras.Sequential([keras.Input((5, 6, 3)), layers.Conv2D(3, 1, activation="sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    return model


def softplus():
    return mlp(activation="softplus")


def lstm():
    return keras.Sequential([keras.Input((5, 4)), layers.LSTM(3), layers.Dense(3)])


entropy = partial(losses.SparseCategoricalCrossentropy, from_logits=True)


def segmenting():
    return keras.Sequential([keras.Input((5, 6, 3)), layers.Conv2D(1, 1, activation="sigmoid")])


def dice():
    return lambda mask, found: 1 - 2 * ops.sum(mask * found) / ops.sum(mask + found)
