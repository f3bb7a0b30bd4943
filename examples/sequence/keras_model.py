"""A classifier of token sequences: the original."""

import keras
from keras import layers


def build() -> keras.Model:
    tokens = keras.Input((20,), dtype="int32")
    x = layers.Dropout(0.1)(layers.Embedding(30, 16)(tokens))
    x = layers.Bidirectional(layers.LSTM(16, return_sequences=True))(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x))
    return keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))


def optimizer() -> keras.Optimizer:
    rates = keras.optimizers.schedules.CosineDecay(0.01, decay_steps=315)
    return keras.optimizers.AdamW(rates, weight_decay=0.01, global_clipnorm=1.0)
