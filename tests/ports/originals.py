"""The Keras side of the tests' ports: models, optimizers and losses as users write them."""

import keras
import tensorflow as tf
from keras import layers, optimizers


def net(l2=None, last=None):
    """Has one of nearly everything that a port gets wrong."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(4, 3, strides=2, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.AveragePooling2D(3, strides=1, padding="same"),
            layers.Dropout(0.2),
            layers.Flatten(),
            layers.Dense(16, kernel_regularizer=l2),
            layers.LayerNormalization(),
            layers.Activation("gelu"),
            layers.Dense(10, activation=last),
        ]
    )


def net_with_l2():
    return net(l2=keras.regularizers.L2(0.01))


def net_with_softmax():
    return net(last="softmax")


def _small(*middle):
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), *middle, layers.Dense(10)])


def tiny():
    return _small(layers.Dense(16, activation="relu"), layers.Dropout(0.25))


class TruncatedNoise(layers.Layer):
    """twinrun shares no truncated normal draws."""

    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator()

    def call(self, x, training=False):
        shape = keras.ops.shape(x)
        return (
            x + keras.random.truncated_normal(shape, 0, 0.1, x.dtype, self.seed) if training else x
        )


def noisy():
    return _small(layers.Dense(16, activation="relu"), TruncatedNoise(), layers.Dropout(0.25))


def float32_only():
    return _small(layers.Dense(16, activation="relu", dtype="float32"), layers.Dropout(0.25))


def with_a_slope():
    return _small(layers.Dense(16), layers.PReLU(name="slope"), layers.Dropout(0.25))


def kinked():
    """The test sets its weights so that one input of the ReLU is all but zero."""
    leaky, plain = layers.Dense(16, activation=layers.LeakyReLU(0.1)), layers.Dense(16)
    return _small(leaky, plain, layers.ReLU())


def capped():
    return _small(layers.Dense(16, activation="relu6"), layers.Dropout(0.25))


def constrained():
    limit = keras.constraints.MaxNorm(3)
    return _small(
        layers.Dense(16, activation="relu", kernel_constraint=limit), layers.Dropout(0.25)
    )


def oddities():
    """Kinks at zero, branches that only dilation tells apart, and axes moved by hand."""
    x = layers.Conv2D(2, 3, strides=4, activation="selu")(inputs := keras.Input((28, 28, 1)))
    near, far = (layers.Conv2D(2, 3, padding="same", dilation_rate=rate)(x) for rate in (1, 2))
    x = layers.Flatten()(layers.Permute((2, 1, 3))(near + 2 * far))
    x = layers.LayerNormalization(center=False, scale=False)(x)
    return keras.Model(inputs, layers.Dense(10)(x))


def decoder():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Flatten(),
            layers.Dense(48),
            layers.Reshape((4, 4, 3)),
            layers.Conv2D(2, 3),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def convolutions():
    x = inputs = keras.Input((28, 28, 1))
    x = layers.LeakyReLU(0.1)(layers.Conv2D(4, 5, strides=3)(x))
    x = layers.Conv2D(4, 3, groups=2, padding="same", dilation_rate=2, activation="tanh")(x)
    x = layers.SpatialDropout2D(0.25)(layers.DepthwiseConv2D(3, depth_multiplier=2)(x))
    wide = layers.SeparableConv2D(6, 3, padding="same", activation="relu")(x)
    x = layers.GroupNormalization(2)(layers.Concatenate()([x, wide]))
    x = layers.MaxPooling2D(3)(layers.Conv2DTranspose(3, 3, strides=2, padding="same")(x))
    x = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Flatten()(x)))
    return keras.Model(inputs, layers.Dense(10)(x))


def branches():
    """Two layers that only their names tell apart."""
    x = layers.Flatten()(inputs := keras.Input((28, 28, 1)))
    gate = layers.Dense(8, activation="sigmoid", name="gate")(x)
    value = layers.Dense(8, activation="relu", name="value")(x)
    return keras.Model(inputs, layers.Dense(10)(layers.Multiply()([value, gate])))


def _tokens(*middle):
    return keras.Sequential([keras.Input((12,)), layers.Embedding(20, 8), *middle, layers.Dense(3)])


def lstm():
    return _tokens(layers.LSTM(6))


def stacked():
    x = layers.Embedding(20, 8)(tokens := keras.Input((12,)))
    x = layers.Dropout(0.2)(layers.RNN(layers.GRUCell(4), return_sequences=True)(x))
    _, state = layers.GRU(4, return_sequences=True, return_state=True)(x)
    return keras.Model(tokens, layers.Dense(3)(layers.Dropout(0.1)(state)))


def recurrent():
    return _tokens(
        layers.Conv1D(5, 3, padding="causal", activation="relu"),
        layers.Dropout(0.1),
        layers.MaxPooling1D(2),
        layers.Bidirectional(layers.GRU(4, return_sequences=True)),
        layers.Bidirectional(layers.GRU(4, dropout=0.2)),
    )


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = layers.Dense(3)
        self.embedding = layers.Embedding(20, 8)
        self.positions = self.add_weight(shape=(12, 8), initializer="random_normal")
        self.attention = layers.MultiHeadAttention(2, 4, dropout=0.1)
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.widen, self.narrow = layers.Dense(16), layers.Dense(8)

    def call(self, tokens, training=False):
        def drop(x):
            return tf.nn.dropout(x, 0.1) if training else x

        x = self.embedding(tokens) + self.positions
        x = self.norms[0](x + drop(self.attention(x, x)))
        x = self.norms[1](x + drop(self.narrow(drop(tf.nn.relu(self.widen(x))))))
        return self.head(tf.reduce_mean(x, axis=1))


def regressor(last=None):
    hidden = layers.Dense(8, activation="relu")
    return keras.Sequential([keras.Input((6,)), hidden, layers.Dense(1, activation=last)])


def binary():
    return regressor("sigmoid")


def adam():
    return optimizers.Adam()


def adadelta():
    return optimizers.Adadelta()


def rmsprop():
    return optimizers.RMSprop()


def nadam():
    return optimizers.Nadam()


def momentum_with_decay():
    return optimizers.SGD(optimizers.schedules.ExponentialDecay(0.05, 1, 0.9), momentum=0.9)


def momentum_with_late_drop():
    rates = optimizers.schedules.PiecewiseConstantDecay([99], [0.05, 0.005])
    return optimizers.SGD(rates, momentum=0.9)


def averaging():
    return optimizers.Adam(use_ema=True)


def slight_decay():
    return optimizers.AdamW(weight_decay=1e-5)


def drop_after_the_run():
    return optimizers.Adam(optimizers.schedules.PiecewiseConstantDecay([5000], [1e-3, 1e-5]))


def on_probabilities():
    return keras.losses.SparseCategoricalCrossentropy()


def on_one_hot():
    return keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)


def squared_error():
    return keras.losses.MeanSquaredError()


def wrapped_for_horovod():
    import horovod.tensorflow.keras as hvd

    hvd.init()
    return hvd.DistributedOptimizer(optimizers.Adam())


def for_tensorflow_1():
    return tf.placeholder(tf.float32)


def for_keras_2():
    from keras.layers.convolutional import Conv2D

    return Conv2D


def without_allreduce():
    import horovod.tensorflow as hvd

    from tf_impl.models import mnist_cnn

    hvd.grouped_allreduce = lambda tensors, **_: tensors
    return mnist_cnn()


def without_mirrored_allreduce():
    from tf_impl.models import mnist_cnn
    from tf_impl.strategies import mirrored

    mirrored._allreduce = list
    return mnist_cnn()


def fed_from_the_device():
    """On the CPU, by the code that feeds a GPU."""
    from twinrun.shared.train.replica import ReplicaSpec

    ReplicaSpec.data_on_device = True
    return tiny()


class NoXla(layers.Layer):
    """Says so only once it is called, as an LSTM does when it finds cuDNN."""

    def call(self, x):
        self.supports_jit = False
        with tf.control_dependencies([tf.strings.length(tf.strings.as_string(tf.timestamp()))]):
            return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


def without_xla():
    return _small(layers.Dense(16), NoXla(name="no_xla"))
