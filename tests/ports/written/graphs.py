"""Small random Keras graphs with odd sizes, strides and paddings: `graph_0`, `graph_1`, ..."""

import random

import keras
from keras import layers as L


def random_graph(seed):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2))

    def each_axis(*options):
        return tuple(draw.choice(options) for _ in range(rank))

    def window(x):
        size = tuple(min(draw.randint(1, 4), length) for length in x.shape[1:-1])
        return size, each_axis(1, 1, 2, 3), draw.choice(("same", "valid"))

    def of(name):
        return getattr(L, name.replace("?", str(rank)))

    def activation():
        return draw.choice((None, "relu", "tanh", "silu"))

    def alike_strides(x):
        size, strides, padding = window(x)
        return size, strides[0], padding

    def branches(x):
        width = x.shape[-1]
        size = draw.randint(1, 3)
        y = of("Conv?D")(width, size, padding="same", dilation_rate=draw.randint(1, 2))(x)
        return draw.choice((L.Add, L.Multiply, L.Concatenate, L.Average))()([x, y])

    def sides(most):
        amounts = tuple((draw.randint(0, most), draw.randint(0, most)) for _ in range(rank))
        return amounts if rank > 1 else amounts[0]

    steps = [
        lambda x: of("Conv?D")(draw.randint(2, 5), *window(x), activation=activation())(x),
        lambda x: of("Conv?DTranspose")(draw.randint(2, 3), *window(x))(x),
        lambda x: of("DepthwiseConv?D")(*alike_strides(x), draw.randint(1, 2))(x),
        lambda x: of("SeparableConv?D")(3, *alike_strides(x), activation=activation())(x),
        lambda x: of("MaxPooling?D")(*window(x))(x),
        lambda x: of("AveragePooling?D")(*window(x))(x),
        lambda x: of("ZeroPadding?D")(sides(2))(x),
        lambda x: of("Cropping?D")(sides(int(min(x.shape[1:-1]) > 2)))(x),
        lambda x: of("UpSampling?D")(2)(x),
        lambda x: L.Dense(draw.randint(3, 5), activation())(x),
        lambda x: L.BatchNormalization(momentum=0.5)(x),
        lambda x: L.Permute(draw.sample(range(1, rank + 2), rank + 1))(x),
        branches,
    ]
    x = inputs = keras.Input((*each_axis(5, 7, 8, 11), draw.randint(1, 3)))
    x = steps[0](x)
    for step in draw.choices(steps, k=draw.randint(3, 6)):
        x = step(x)
    ends = L.Flatten, of("GlobalAveragePooling?D"), of("GlobalMaxPooling?D")
    model = keras.Model(inputs, L.Dense(3)(draw.choice(ends)()(x)))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def __getattr__(name):
    if not name.startswith("graph_"):
        raise AttributeError(name)
    return lambda: random_graph(int(name.removeprefix("graph_")))
