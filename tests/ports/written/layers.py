"""Keras models for `twinrun port`, as rows: an input's shape, then a chain of layers."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

IMAGE, SERIES, VECTOR, VOLUME, TOKENS = (7, 6, 3), (7, 4), (6,), (4, 5, 3, 2), "tokens"


def two(merge, first=None, second=None):
    return lambda x: merge([(first or L.Dense(4))(x), (second or L.Dense(4))(x)])


def masked(*layers):
    return TOKENS, L.Embedding(11, 4, mask_zero=True), *layers


def attend(layer, **options):
    return lambda x: layer(x, x, **options)


def seq2seq(x):
    _, *state = L.LSTM(3, return_state=True)(x)
    return L.LSTM(3, return_sequences=True)(x, initial_state=state)


def all_states(layer):
    return lambda x: L.Concatenate()([L.Flatten()(each) for each in layer(x)])


def squeeze_and_excite(x):
    gate = L.Dense(3, "sigmoid")(L.GlobalAveragePooling2D()(x))
    return L.Multiply()([x, L.Reshape((1, 1, 3))(gate)])


def siamese(x):
    table, tower = L.Embedding(11, 3), keras.Sequential([L.GlobalMaxPooling1D(), L.Dense(2)])
    return tower(table(x[:, :3])) * tower(table(x[:, 3:]))


class GatedCell(L.Layer):
    state_size = 3

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1] + 3, 3))

    def call(self, x, states):
        new = states[0] / 2 + ops.tanh(ops.concatenate([x, *states], -1) @ self.kernel)
        return new, [new]


class PositionBias(L.Layer):
    def build(self, shape):
        self.table = self.add_weight((3, shape[-1]))

    def call(self, x):
        return x * ops.take(self.table, np.arange(x.shape[1]) % 3, axis=0)


def each_of(names):
    return lambda x: L.Concatenate()([L.Dense(2, name)(x * 3) for name in names.split()])


ROWS = {
    "dense": lambda: (SERIES, L.Dense(5, ops.gelu), L.Dense(3, use_bias=False), L.Identity()),
    "einsum_dense": lambda: (
        SERIES,
        L.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", "de"),
        L.EinsumDense("abcd,cde->abe", (None, 3)),
        L.EinsumDense("abc,cd->adb", (2, None)),
    ),
    "embedding": lambda: (TOKENS, L.Embedding(11, 3), L.Flatten()),
    "shared": lambda: (TOKENS, siamese),
    "reversible_embedding": lambda: (
        TOKENS,
        lambda x: (table := L.ReversibleEmbedding(11, 4))(L.Dense(4)(table(x)), reverse=True),
    ),
    "category_encoding": lambda: (
        TOKENS,
        lambda x: L.CategoryEncoding(11, "one_hot")(x) + L.CategoryEncoding(11)(x)[:, None],
        L.Dense(2),
    ),
    "conv1d": lambda: (
        SERIES,
        L.Conv1D(4, 3, padding="causal", dilation_rate=2),
        L.Conv1D(4, 2, 2, "same", groups=2, activation="gelu"),
        L.SeparableConv1D(3, 2),
        L.DepthwiseConv1D(2, padding="same"),
        L.Conv1DTranspose(2, 3, 2),
    ),
    "conv2d": lambda: (
        IMAGE,
        L.Conv2D(4, (3, 2), padding="same", activation=L.LeakyReLU(0.1)),
        L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        L.SeparableConv2D(3, 3, padding="same", activation="relu"),
        L.Flatten(),
        L.Dense(2),
    ),
    "conv3d": lambda: (VOLUME, L.Conv3D(3, 2, (2, 1, 2), "same"), L.Conv3DTranspose(2, 2, 2)),
    "transposed": lambda: (
        (3, 4, 2),
        L.Conv2DTranspose(3, 3, 2, "same"),
        L.Conv2DTranspose(2, (1, 4), (2, 1), "valid"),
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
    ),
    "any_size": lambda: (
        (None, None, 3),
        L.Conv2D(3, 3, 2, "same"),
        L.AveragePooling2D(3, 2, "same"),
        L.MaxPooling2D(3, 2, "same"),
        L.GlobalMaxPooling2D(),
    ),
    "pooling": lambda: (
        (9, 8, 2),
        L.Conv2D(3, 1),
        L.MaxPooling2D(3, 2, "same"),
        L.AveragePooling2D(2, 1, "same"),
        L.MaxPooling2D(2, 1, "same"),
        L.AveragePooling2D(3, 2, "same"),
        L.GlobalAveragePooling2D(keepdims=True),
    ),
    "pooling1d": lambda: (SERIES, L.Dense(3), L.MaxPooling1D(), L.GlobalAveragePooling1D()),
    "pooling3d": lambda: (VOLUME, L.Dense(3), L.AveragePooling3D(2), L.GlobalMaxPooling3D()),
    "adaptive": lambda: (
        (8, 6, 3),
        L.Conv2D(2, 1),
        L.AdaptiveAveragePooling2D((5, 4)),
        L.AdaptiveMaxPooling2D(3),
    ),
    "batch_norm": lambda: (
        SERIES,
        L.Dense(3),
        L.BatchNormalization(momentum=0.8, scale=False),
        L.Dense(3, "tanh"),
        L.BatchNormalization(1, center=False, epsilon=0.1),
        L.BatchNormalization(trainable=False),
    ),
    "layer_norm": lambda: (
        IMAGE,
        L.Conv2D(4, 1),
        L.LayerNormalization(),
        L.LayerNormalization((1, 2, 3), center=False),
        L.GroupNormalization(2),
        L.RMSNormalization(),
        L.UnitNormalization(),
    ),
    "scaling": lambda: (
        IMAGE,
        L.Rescaling(1 / 127.5, -1),
        L.Rescaling([1.0, 2.0, 3.0]),
        L.Normalization(mean=[-1, -2, -3], variance=[0.01, 0.02, 0.04]),
        L.Conv2D(2, 2),
    ),
    "resizing": lambda: (
        IMAGE,
        L.Resizing(9, 8),
        L.CenterCrop(6, 5),
        L.Conv2D(2, 2),
        L.Resizing(3, 7, "nearest"),
        L.UpSampling2D(interpolation="bilinear"),
        L.Resizing(4, 4, crop_to_aspect_ratio=True),
    ),
    "reshaping": lambda: (
        IMAGE,
        L.Conv2D(2, 1),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.Cropping2D(((2, 1), (0, 3))),
        L.UpSampling2D((1, 2)),
        L.Permute((2, 1, 3)),
        L.Reshape((-1, 4)),
        L.Cropping1D((20, 5)),
        L.ZeroPadding1D(1),
        L.UpSampling1D(),
        L.Flatten(),
        L.Dense(3),
        L.RepeatVector(2),
    ),
    "merging": lambda: (
        SERIES,
        *map(two, (L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum())),
        two(L.Concatenate(1)),
        two(L.Dot(-1, normalize=True)),
    ),
    "gate": lambda: (IMAGE, L.Conv2D(3, 1), squeeze_and_excite),
    "activations": lambda: (
        VECTOR,
        each_of(
            "celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu "
            "log_sigmoid log_softmax mish relu6 selu sigmoid silu soft_shrink softmax softplus "
            "softsign sparse_plus sparse_sigmoid squareplus tanh_shrink"
        ),
    ),
    "activation_layers": lambda: (
        IMAGE,
        L.Conv2D(3, 1),
        L.PReLU("ones", shared_axes=[1, 2]),
        L.PReLU(keras.initializers.Constant(0.3)),
        L.ELU(0.5),
        L.ReLU(1.5, 0.1, 0.2),
        L.Conv2D(3, 1),
        L.ReLU(1.0),
        L.Softmax(1),
    ),
    "lstm": lambda: (SERIES, L.LSTM(3, return_sequences=True), L.LSTM(2, go_backwards=True)),
    "gru": lambda: (SERIES, L.GRU(3, return_sequences=True), L.GRU(2, reset_after=False)),
    "simple_rnn": lambda: (SERIES, L.SimpleRNN(3, "relu", return_sequences=True), L.SimpleRNN(2)),
    "other_activation": lambda: (SERIES, L.Bidirectional(L.LSTM(3, "softsign", "hard_sigmoid"))),
    "states": lambda: (SERIES, seq2seq, all_states(L.Bidirectional(L.GRU(2, return_state=True)))),
    "stacked_cells": lambda: (SERIES, L.RNN([L.LSTMCell(3), L.GRUCell(2)])),
    "own_cell": lambda: masked(L.RNN(GatedCell())),
    "conv_lstm": lambda: (VOLUME, L.ConvLSTM2D(2, (3, 2), padding="same")),
    "time_distributed": lambda: (
        VOLUME,
        L.TimeDistributed(L.Conv2D(2, 2)),
        L.TimeDistributed(L.Flatten()),
        L.TimeDistributed(L.Dense(2)),
    ),
    "masked_lstm": lambda: masked(
        L.Bidirectional(L.LSTM(3, return_sequences=True), "sum"),
        L.GRU(3, return_sequences=True),
        L.BatchNormalization(),
        L.GlobalAveragePooling1D(),
    ),
    "masked_loss": lambda: masked(L.SimpleRNN(3, return_sequences=True), L.Dense(2)),
    "masking": lambda: (SERIES, lambda x: x * (x[..., :1] > -0.5), L.Masking(), L.LSTM(2)),
    "attention": lambda: (
        SERIES,
        attend(L.MultiHeadAttention(2, 2), use_causal_mask=True),
        attend(L.MultiHeadAttention(3, 2, 1, use_bias=False, output_shape=3)),
    ),
    "masked_attention": lambda: masked(attend(L.MultiHeadAttention(2, 2)), L.GlobalMaxPooling1D()),
    "given_masks": lambda: (
        SERIES,
        lambda x: L.MultiHeadAttention(2, 3)(
            x, x, query_mask=x[..., 0] > 0, key_mask=x[..., 1] > 0
        ),
    ),
    "gathered": lambda: (SERIES, L.Dense(2), PositionBias()),
    "grouped_attention": lambda: (
        SERIES,
        attend(L.GroupQueryAttention(2, 4, 2), use_causal_mask=True),
    ),
    "image_attention": lambda: ((3, 2, 4), attend(L.MultiHeadAttention(2, 2)), L.Flatten()),
    "luong": lambda: masked(two(L.Attention(use_scale=True)), two(L.AdditiveAttention())),
    "operations": lambda: (
        IMAGE,
        L.Conv2D(4, 1),
        lambda x: ops.pad(x, ((0, 0), (1, 1), (2, 0), (0, 0)), "reflect")[:, ::-2, 1:],
        lambda x: ops.concatenate(ops.split(x, 2, -1)[::-1], 2) - ops.mean(x, (1, 2, 3), True),
        lambda x: ops.where(x > 0, ops.sqrt(ops.abs(x) + 1), ops.clip(x, -0.5, 0)),
        lambda x: ops.einsum("nhwc,nhvc->nwv", x, ops.roll(x, 1, 2)),
        lambda x: ops.cumsum(ops.tril(x), 1) / (ops.std(x, 2, True) + 1),
        lambda x: ops.stack([ops.max(x, 1), ops.logsumexp(x, 2), ops.take(x, 2, 1)], -1) / 9,
    ),
    "gram": lambda: ((4, 4, 4), L.Conv2D(4, 1), lambda x: x @ ops.swapaxes(x, 2, 3)),
    "more_operations": lambda: (
        (4, 6, 2),
        L.Conv2D(3, 1),
        lambda x: ops.space_to_depth(x * ops.linspace(1.0, 2.0, 3), 2),
        lambda x: ops.depth_to_space(x + ops.one_hot(ops.argmax(x, -1), 12), 2),
        lambda x: ops.diagonal(x[:, :3], axis1=1, axis2=3),
    ),
    "patches": lambda: ((6, 4, 3), lambda x: ops.image.extract_patches(x, 2), L.Dense(2)),
    "lambda": lambda: (
        VECTOR,
        L.Dense(3),
        L.Lambda(lambda x: x * np.arange(3.0) + ops.sin(x) ** 2),
    ),
    "penalties": lambda: (
        IMAGE,
        L.Conv2D(2, 2, kernel_regularizer="l2", bias_regularizer=keras.regularizers.L1L2(0.1, 0.2)),
        L.ActivityRegularization(0.01, 0.02),
        L.GlobalAveragePooling2D(),
        L.Dense(3, kernel_regularizer="orthogonal_regularizer", activity_regularizer="l1"),
    ),
    "constraints": lambda: (
        IMAGE,
        L.Conv2D(2, 2, kernel_constraint=keras.constraints.MaxNorm(0.5, (0, 1, 2))),
        L.DepthwiseConv2D(2, depth_multiplier=2, depthwise_constraint="unit_norm"),
        L.Flatten(),
        L.Dense(3, kernel_constraint="non_neg", bias_constraint=lambda w: ops.clip(w, -0.01, 0.01)),
        L.Dense(2, kernel_constraint=keras.constraints.MinMaxNorm(0.2, 0.4, axis=1)),
    ),
}
RANDOM_ROWS = {
    "dropout": lambda: (
        IMAGE,
        L.Conv2D(3, 1),
        L.SpatialDropout2D(0.3),
        L.Conv2D(3, 1),
        L.Dropout(0.2, (None, 1, 1, 1)),
        L.Conv2D(3, 1),
        L.GaussianNoise(0.5),
        L.Flatten(),
        L.Dense(5),
        L.AlphaDropout(0.2),
        L.Dense(5),
        L.GaussianDropout(0.2),
    ),
    "dropout_inside": lambda: masked(
        attend(L.MultiHeadAttention(2, 3, dropout=0.2)),
        L.Bidirectional(L.LSTM(3, return_sequences=True, dropout=0.2)),
        L.GRU(3, dropout=0.1, recurrent_dropout=0.3),
    ),
}


def chained(shape, *layers):
    x = inputs = keras.Input((6,), dtype="int32") if shape == TOKENS else keras.Input(shape)
    for layer in layers:
        x = layer(x)
    model = keras.Model(inputs, x)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def __getattr__(name):
    if name not in ROWS | RANDOM_ROWS:
        raise AttributeError(name)
    return lambda: chained(*(ROWS | RANDOM_ROWS)[name]())
