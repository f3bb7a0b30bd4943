"""Models written for Keras 2. `for_keras_2_ports.py` has their ports."""

import tensorflow as tf
import tf_keras as keras
from tf_keras import layers


def convolutions():
    """Depthwise, a fused and a frozen BatchNorm, TensorFlow's operations and dropout."""
    x = inputs = keras.Input((28, 28, 1))
    x = layers.Conv2D(4, 3, strides=3, use_bias=False, kernel_regularizer="l2")(x * 2.0)
    x = layers.LeakyReLU(0.25)(layers.BatchNormalization(momentum=0.9, epsilon=1e-3)(x))
    x = layers.SpatialDropout2D(0.25)(layers.DepthwiseConv2D(3)(x))
    x = layers.BatchNormalization(momentum=0.9, trainable=False)(tf.nn.relu(x))
    x = layers.Dropout(0.25)(tf.reduce_mean(x[:, 1:], axis=[1, 2]))
    model = keras.Model(inputs, layers.Dense(10, activation="softmax")(x))
    model.compile(keras.optimizers.AdamW(0.01), "sparse_categorical_crossentropy")
    return model


def recurrent():
    model = keras.Sequential(
        [
            keras.Input((12,), dtype="int32"),
            layers.Embedding(20, 4),
            layers.LSTM(5, return_sequences=True),
            layers.GRU(5),
            layers.Dense(3),
        ]
    )
    optimizer = keras.optimizers.legacy.Adam(0.01, decay=0.1)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def simple_rnn(dropout=0.0):
    rnn = layers.SimpleRNN(3, dropout=dropout)
    model = keras.Sequential([keras.Input((12,)), layers.Embedding(20, 4), rnn, layers.Softmax()])
    model.compile(keras.optimizers.legacy.Nadam(0.01), "sparse_categorical_crossentropy")
    return model


def dense(optimizer=None):
    hidden = layers.Dense(5, activation="tanh", input_shape=(6,))
    model = keras.Sequential([hidden, layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.legacy.RMSprop(0.01), "mse")
    return model


class Stepping(keras.Model):
    """Its own step, attention, and `training` by position."""

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(20, 4)
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.25)
        self.norm = layers.BatchNormalization(momentum=0.9)
        self.head = layers.Dense(3)

    def call(self, x, training=False):
        x = self.embedding(x)
        return self.head(self.norm(tf.reduce_mean(self.attention(x, x), 1), training))

    def train_step(self, data):
        return super().train_step(data)


def stepping():
    model = Stepping()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
