"""Keras models of the kinds that people have. `torch_models.py` has their ports."""

import keras
import tensorflow as tf
from keras import layers, ops

WORDS, STEPS, WIDTH = 24, 6, 8


def entropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def compiled(model, loss=None, **options):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss or entropy(), **options)
    return model


def stack(shape, *stacked, dtype=None, loss=None):
    return compiled(keras.Sequential([keras.Input(shape, dtype=dtype), *stacked]), loss)


def classifier(shape, *stacked):
    return stack(shape, *stacked, layers.Flatten(), layers.Dense(3))


def mlp(activation=None, loss=None):
    return stack((6,), layers.Dense(WIDTH, "tanh"), layers.Dense(3, activation), loss=loss)


def soft():
    return mlp("softmax", "categorical_crossentropy")


def multi_label():
    return mlp("sigmoid", "binary_crossentropy")


def recommender():
    user, item = (keras.Input((), dtype="int32", name=name) for name in ("user", "item"))
    both = layers.Concatenate()([layers.Embedding(10, 4)(user), layers.Embedding(12, 4)(item)])
    rating = layers.Dense(1)(layers.Dense(WIDTH, "tanh")(both))
    return compiled(keras.Model([user, item], rating), "mse")


def two_heads():
    inputs = keras.Input((6,))
    hidden = layers.Dense(WIDTH, "tanh")(inputs)
    heads = [layers.Dense(3, name="kind")(hidden), layers.Dense(1, name="total")(hidden)]
    losses = {"kind": entropy(), "total": "mse"}
    return compiled(keras.Model(inputs, heads), losses, loss_weights={"kind": 1.0, "total": 0.3})


class Gpt(keras.Model):
    def __init__(self, tied=True):
        super().__init__()
        self.words = layers.Embedding(WORDS, WIDTH)
        self.places = layers.Embedding(STEPS, WIDTH)
        self.attention = layers.MultiHeadAttention(2, WIDTH // 2, dropout=0.2)
        self.norm = layers.LayerNormalization(epsilon=1e-5)
        self.head = None if tied else layers.Dense(WORDS, use_bias=False)

    def call(self, tokens):
        x = self.words(tokens) + self.places(ops.arange(STEPS))
        x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        return self.head(x) if self.head else ops.matmul(x, ops.transpose(self.words.embeddings))


def gpt():
    return compiled(Gpt(), entropy(ignore_class=0))


def untied_gpt():
    return compiled(Gpt(tied=False), entropy(ignore_class=0))


def unet():
    inputs = keras.Input((8, 8, 3))
    skip = layers.Conv2D(4, 3, padding="same", activation="tanh")(inputs)
    low = layers.Conv2D(5, 3, padding="same", activation="tanh")(layers.AveragePooling2D(2)(skip))
    joined = layers.Concatenate()([layers.Conv2DTranspose(4, 2, strides=2)(low), skip])
    return compiled(keras.Model(inputs, layers.Conv2D(3, 1)(joined)), entropy(ignore_class=255))


def tagger():
    words = layers.Embedding(WORDS, WIDTH, mask_zero=True)
    return stack((STEPS,), words, layers.Dense(WORDS), dtype="int32")


def attending(attend):
    inputs = keras.Input((5, WIDTH))
    pooled = layers.GlobalAveragePooling1D()(attend(inputs))
    return compiled(keras.Model(inputs, layers.Dense(3)(pooled)))


def attention():
    return attending(lambda x: layers.MultiHeadAttention(2, WIDTH // 2, dropout=0.25)(x, x))


def by_hand(query, key, value):
    query, key, value = (ops.reshape(each, (-1, 5, 2, 4)) for each in (query, key, value))
    weights = layers.Dropout(0.25)(ops.softmax(ops.einsum("nthd,nshd->nhts", query, key) / 2))
    heads = ops.einsum("nhts,nshd->nthd", weights, value)
    return layers.Dense(WIDTH)(ops.reshape(heads, (-1, 5, WIDTH)))


def three_dense():
    return attending(lambda x: by_hand(*(layers.Dense(WIDTH)(x) for _ in range(3))))


def fused_dense():
    return attending(lambda x: by_hand(*ops.split(layers.Dense(3 * WIDTH)(x), 3, axis=-1)))


def encoder_layer():
    def encode(x):
        attended = layers.MultiHeadAttention(2, WIDTH // 2, dropout=0.1)(x, x)
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dropout(0.1)(attended))
        fed = layers.Dense(WIDTH)(layers.Dropout(0.1)(layers.Dense(12, "relu")(x)))
        return layers.LayerNormalization(epsilon=1e-5)(x + layers.Dropout(0.1)(fed))

    return attending(encode)


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(5, WIDTH)

    def call(self, x):
        return x + self.table(ops.arange(5))


def positions():
    return attending(lambda x: layers.Dense(6, "tanh")(layers.Dropout(0.2)(Positions()(x))))


def siamese():
    inputs = keras.Input((6,))
    tower = layers.Dense(4, "tanh")
    return compiled(
        keras.Model(inputs, layers.Dense(3)(tower(inputs[:, :3]) * tower(inputs[:, 3:])))
    )


def conv1d():
    return classifier((4, 4), layers.Conv1D(5, 3), layers.Conv1DTranspose(2, 2, strides=2))


def conv3d():
    convolutions = layers.Conv3D(3, 2), layers.Conv3DTranspose(2, 2, strides=2)
    return classifier((4, 5, 6, 2), *convolutions)


def channels_first(flatten="channels_first"):
    first = {"data_format": "channels_first"}
    convolution = layers.Conv2D(4, 3, activation="tanh", **first)
    return stack(
        (3, 8, 8), convolution, layers.Dropout(0.2), layers.Flatten(flatten), layers.Dense(3)
    )


def channels_first_flattened_as_it_is():
    return channels_first("channels_last")


def pointwise():
    return classifier((8, 8, 3), layers.Conv2D(4, 3), layers.Dense(2, "tanh"))


def small_layers():
    norm = layers.GroupNormalization(-1, epsilon=1e-5)
    slope = layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1])
    recurrent = layers.SimpleRNN(5, return_sequences=True)
    ends = layers.RMSNormalization(), layers.Dense(5), layers.RMSNormalization()
    return classifier((7, 4), layers.Conv1D(5, 2), norm, slope, recurrent, *ends)


def noisy():
    noises = layers.GaussianNoise(0.3), layers.GaussianDropout(0.2)
    return classifier((8, 8, 3), layers.Conv2D(4, 3), *noises)


class StochasticDepth(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        if not training:
            return x
        draw = keras.random.uniform((ops.shape(x)[0], 1), dtype=x.dtype, seed=self.seed)
        return x / 0.7 * ops.floor(0.7 + draw)


def residual(drop):
    inputs = keras.Input((6,))
    branch = drop(layers.Dense(6, "tanh")(inputs))
    return compiled(keras.Model(inputs, layers.Dense(3)(inputs + branch)))


def depth_by_dropout():
    return residual(layers.Dropout(0.3, noise_shape=(None, 1)))


def depth_by_uniform():
    return residual(StochasticDepth())


class Vae(keras.Model):
    """As keras.io writes it: a `train_step`, and no `call`."""

    def __init__(self):
        super().__init__()
        self.mean, self.log_variance = layers.Dense(2), layers.Dense(2)
        self.decoder = layers.Dense(6, "sigmoid")
        self.tracker = keras.metrics.Mean(name="total")

    def losses_of(self, x):
        mean, log_variance = self.mean(x), self.log_variance(x)
        noise = tf.random.normal(tf.shape(mean), dtype=mean.dtype)
        decoded = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        divergence = -0.5 * ops.mean(1 + log_variance - mean**2 - ops.exp(log_variance))
        return decoded, ops.mean((decoded - x) ** 2), divergence

    def train_step(self, data):
        with tf.GradientTape() as tape:
            total = sum(self.losses_of(data)[1:])
        gradients = tape.gradient(total, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.tracker.update_state(total)
        return {"loss": self.tracker.result()}


class VaeByAddLoss(Vae):
    train_step = keras.Model.train_step

    def call(self, x):
        decoded, error, divergence = self.losses_of(x)
        self.add_loss(error + divergence)
        return decoded


def vae(kind=Vae):
    model = kind()
    model.compile(keras.optimizers.SGD(0.05))
    return model


def vae_by_add_loss():
    return vae(VaeByAddLoss)


def strided():
    same = {"strides": 2, "padding": "same"}
    return classifier(
        (8, 8, 3),
        layers.Conv2D(4, 3, **same),
        layers.Conv2DTranspose(4, 3, **same),
        layers.Conv2D(5, 3, **same),
        layers.MaxPooling2D(3, **same),
    )


def sentences(*stacked):
    words = layers.Embedding(WORDS, WIDTH, mask_zero=True)
    return stack((STEPS,), words, *stacked, layers.Dense(3), dtype="int32")


def masked_gru():
    return sentences(layers.GRU(5))


def masked_mean():
    return sentences(layers.GlobalAveragePooling1D())


def bidirectional():
    return stack((7, 4), layers.Bidirectional(layers.GRU(5)), layers.Dense(3))


def frozen_base():
    inputs = keras.Input((6,))
    base = keras.Sequential([layers.Dense(WIDTH, "tanh"), layers.Dropout(0.5)])
    head = layers.Dense(3)(layers.Dropout(0.2, name="top_dropout")(base(inputs, training=False)))
    return compiled(keras.Model(inputs, head))


def shifted():
    inputs = keras.Input((6,))
    hidden = ops.square(layers.Dense(WIDTH)(inputs)) + 1
    return compiled(keras.Model(inputs, layers.Dense(3)(hidden)))


def resnet50():
    return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)


class Scored(layers.Layer):
    """A custom layer that holds its own kernel, bias and scoring vector."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 6))
        self.bias = self.add_weight((6,), "zeros")
        self.score = self.add_weight((6,))

    def call(self, x):
        hidden = ops.tanh(ops.matmul(x, self.kernel) + self.bias)
        return hidden * ops.sum(hidden * self.score, axis=-1, keepdims=True)


def custom_weights():
    return attending(Scored())


def patches():
    inputs = keras.Input((8, 8, 3))
    tiles = ops.transpose(ops.reshape(inputs, (-1, 2, 4, 2, 4, 3)), (0, 1, 3, 2, 4, 5))
    embedded = layers.Dense(WIDTH, "tanh")(ops.reshape(tiles, (-1, 4, 48)))
    return compiled(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(embedded))))


class Jitter(layers.Layer):
    """A whole number for each sample, and a draw for no sample in particular that is not used."""

    def call(self, x):
        steps = tf.random.uniform((tf.shape(x)[0], 1), 2, 9, tf.int64)
        return x * ops.cast(steps, x.dtype) + 0 * tf.random.normal((6,), dtype=x.dtype)


def jittered():
    return stack((6,), Jitter(), layers.Dense(3))


def ratings_by_features():
    return stack((6,), layers.Dense(WIDTH, "tanh"), layers.Dense(1), loss="mse")
