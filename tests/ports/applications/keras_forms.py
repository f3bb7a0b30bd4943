"""Keras models whose ports in `torch_forms.py` hold the same weights in another form or order."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from keras_models import STEPS, WIDTH, WORDS, classifier, compiled, stack
from loaders import heights


def conv_lstm():
    recurrent = layers.ConvLSTM2D(3, 3, padding="same", return_sequences=True)
    return classifier((3, 4, 4, 2), recurrent, layers.Dropout(0.2))


def frames():
    each = keras.Sequential([layers.Conv2D(4, 3, activation="tanh"), layers.Flatten()])
    return classifier((3, 4, 4, 2), layers.TimeDistributed(each))


def cells():
    inputs = keras.Input((7, 4))
    sequence = layers.RNN([layers.GRUCell(5), layers.GRUCell(5)], return_sequences=True)(inputs)
    state = layers.LSTM(6)(sequence)
    state, _ = layers.GRUCell(6)(inputs[:, 0], [state])
    return compiled(keras.Model(inputs, layers.Dense(3)(state)))


class GatedCell(layers.Layer):
    state_size = 5

    def build(self, shape):
        self.value, self.gate = layers.Dense(5, "tanh"), layers.Dense(5, "sigmoid")
        for each in (self.value, self.gate):
            each.build((None, shape[-1] + 5))

    def call(self, x, states):
        both = ops.concatenate([x, states[0]], -1)
        state = self.value(both) * self.gate(both)
        return state, [state]


def gated_cell():
    return classifier((7, 4), layers.RNN(GatedCell()))


def decoder():
    return stack(
        (6,),
        layers.Dense(18, use_bias=False),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Reshape((2, 3, 3)),
        layers.Conv2D(8, 3, padding="same"),
        layers.Lambda(lambda x: tf.nn.depth_to_space(x, 2)),
        loss="mse",
    )


def known_decoder():
    """Its weights count up, so that a port can hold the same."""
    kernel = keras.initializers.Constant(np.arange(6 * 48).reshape(6, 48) / 300)
    dense = layers.Dense(48, use_bias=False, kernel_initializer=kernel)
    return stack((6,), dense, layers.Reshape((4, 6, 2)), loss="mse")


def llama_block():
    inputs = keras.Input((5, WIDTH))
    x = inputs + layers.GroupQueryAttention(2, 4, 2)(inputs, inputs, use_causal_mask=True)
    x = layers.Dense(6, "silu")(x) * layers.Dense(6)(x)
    return compiled(keras.Model(inputs, layers.Dense(3)(x[:, -1])))


def extracted_patches():
    patches = layers.Lambda(lambda x: ops.image.extract_patches(x, 4))
    return classifier((8, 8, 3), patches, layers.Dense(5, "tanh"))


def normalized_mlp():
    hidden = layers.Dense(6, "tanh"), layers.Dropout(0.2), layers.LayerNormalization()
    return classifier((6,), *hidden)


def normalized_channels():
    return classifier((8, 8, 3), layers.Conv2D(9, 4, 4), layers.LayerNormalization())


class CosineHead(layers.Layer):
    def build(self, shape):
        self.filters = self.add_weight(shape=(3, 3, shape[-1], 4))
        self.centers = self.add_weight(shape=(4, 3))

    def call(self, x):
        features = ops.mean(ops.tanh(ops.conv(x, self.filters)), (1, 2))
        return features @ ops.normalize(self.centers, axis=0)


def cosine_head():
    return stack((8, 8, 3), CosineHead())


def text_cnn():
    embedded = layers.Embedding(WORDS, 4), layers.Conv1D(5, 2, activation="tanh")
    return stack((STEPS,), *embedded, layers.Flatten(), layers.Dense(3), dtype="int32")


def skips():
    inputs = x = keras.Input((6,))
    found = []
    for width in (4, 5):
        hidden = layers.Dense(width, "tanh")(x)
        found.append(layers.Dense(3)(hidden))
        x = x + layers.Dense(6)(hidden)
    return compiled(keras.Model(inputs, layers.Add()(found)))


def mean_and_scale():
    def likelihood(y, both):
        mean, log_scale = ops.split(both, 2, axis=-1)
        return ops.square((y - mean) * ops.exp(-log_scale)) / 2 + log_scale

    inputs = keras.Input((6,))
    both = layers.Concatenate()([layers.Dense(1)(inputs), layers.Dense(1)(inputs)])
    return compiled(keras.Model(inputs, both), likelihood)


class Contrastive(keras.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right = layers.Dense(4), layers.Dense(4)

    def call(self, x):
        return self.left(x[:, :3]) @ ops.transpose(self.right(x[:, 3:]))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return -ops.mean(ops.diagonal(ops.log_softmax(y_pred)))


def contrastive():
    return compiled(Contrastive())


class KeepsBelow(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        if not training:
            return x
        keep = keras.random.uniform((ops.shape(x)[0], 1), seed=self.seeds) < 0.75
        return x * ops.cast(keep, x.dtype) / 0.75


def keeps_below():
    return classifier((6,), layers.Dense(WIDTH), KeepsBelow())


def drops_samples():
    return classifier((6,), layers.Dense(WIDTH), layers.Dropout(0.25, noise_shape=(None, 1)))


def alpha_dropout():
    return classifier((6,), layers.Dense(WIDTH, "selu"), layers.AlphaDropout(0.25))


def adapted():
    normalization = layers.Normalization()
    normalization.adapt(heights()["x"])
    inputs = keras.Input((6,))
    x = normalization(inputs)
    return compiled(keras.Model(inputs, layers.Dense(3, "tanh")(x) * layers.Dense(3)(x)))


class DropsMost(KeepsBelow):
    def call(self, x, training=False):
        if not training:
            return x
        return (
            4 * x * ops.cast(keras.random.uniform(ops.shape(x), seed=self.seeds) >= 0.75, x.dtype)
        )


def dropping_most():
    return classifier((6,), layers.Dense(WIDTH), DropsMost())


def einsum():
    return classifier((7, 4), layers.EinsumDense("ntc,chd->nthd", (7, 2, 3)))


def softmax_along_columns():
    return stack((6,), layers.Dense(9), layers.Reshape((3, 3)), layers.Softmax(), loss="mse")


class TwoOutputs(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (layers.Dense(width) for width in (1, 2, 4))

    def call(self, x):
        return ops.concatenate([self.a(x), self.b(x)], 1), self.c(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.square(ops.concatenate(y_pred, 1)))


def two_outputs():
    return compiled(TwoOutputs())


def resized():
    """TensorFlow resizes in float32, and clips to its range first."""
    upsampling = layers.UpSampling2D(interpolation="bilinear")
    return classifier((8, 8, 3), layers.Conv2D(2, 3, activation="relu"), upsampling)


def clipped():
    return classifier((6,), layers.Dense(5, "relu"), layers.Lambda(lambda x: ops.clip(x, -50, 50)))


def normalized_towers():
    inputs = keras.Input((6,))
    tower = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
    joined = tower(inputs[:, :3]) * tower(inputs[:, 3:])
    return compiled(keras.Model(inputs, layers.Dense(3)(joined)))


def experts():
    inputs = keras.Input((6,))
    gate = layers.Dense(2, "softmax")(inputs)
    logits = ops.stack([layers.Dense(3)(inputs) for _ in range(2)], axis=1)
    return compiled(keras.Model(inputs, ops.sum(logits * gate[..., None], axis=1)))


def summed():
    total = layers.Lambda(lambda x: ops.sum(x, axis=1, keepdims=True))
    return stack((6,), layers.Dense(4), total, loss="mse")


def response_normalized():
    normalization = layers.Lambda(lambda x: tf.nn.local_response_normalization(x, 1, 2, 0.1, 0.75))
    inputs = keras.Input((8, 8, 3))
    features = layers.Flatten()(normalization(layers.Conv2D(4, 3)(inputs)))
    return compiled(keras.Model(inputs, layers.Dense(3)(features)))


def graph_attention(heads=2):
    inputs = keras.Input((7, 4))
    scores = layers.Reshape((7, heads, 7))(layers.Dense(heads * 7)(inputs))
    scores = layers.Lambda(lambda x: tf.nn.leaky_relu(tf.transpose(x, (0, 2, 1, 3))))(scores)
    mixed = ops.matmul(layers.Dropout(0.2)(ops.softmax(scores)), inputs[:, None])
    return compiled(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(ops.max(mixed, 1)))))


def a_head_for_each_node():
    return graph_attention(heads=7)


def mixed_tokens():
    moved = layers.Dense(5), layers.Permute((2, 1)), layers.Dropout(0.2), layers.Dense(6)
    return classifier((7, 4), *moved)


def enlarged():
    """So many values that some round the other way in float32 after the least change."""
    upsampling = layers.UpSampling2D(interpolation="bilinear")
    return classifier((8, 8, 3), layers.Conv2D(256, 3), upsampling, layers.Conv2D(2, 1))
