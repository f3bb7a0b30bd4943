"""The built-in Keras models. `torch_impl/models.py` holds their ports, line for line."""

import keras
from keras import layers


def mnist_cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(10),
        ]
    )


def fashion_cnn() -> keras.Model:
    def stage(filters: int) -> list[keras.Layer]:
        return [
            layers.Conv2D(filters, 3, padding="same", activation="relu"),
            layers.Conv2D(filters, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(2),
        ]

    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            *stage(32),
            *stage(64),
            *stage(128),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10),
        ]
    )


def alexnet(width: float = 1.0, l2: float = 0.0) -> keras.Model:
    """`width` scales every hidden layer; `l2` penalizes the first kernel."""
    c1, c2, c3, c4, d1, d2 = (round(n * width) for n in (96, 256, 512, 1024, 3072, 4096))
    penalty = keras.regularizers.L2(l2) if l2 else None

    def block() -> list[keras.Layer]:
        return [layers.BatchNormalization(), layers.ReLU()]

    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(c1, 11, padding="same", kernel_regularizer=penalty),
            *block(),
            layers.MaxPooling2D(2),
            layers.Conv2D(c2, 5, padding="same"),
            *block(),
            layers.MaxPooling2D(2),
            layers.ZeroPadding2D(1),
            layers.Conv2D(c3, 3, padding="same"),
            *block(),
            layers.MaxPooling2D(2),
            layers.ZeroPadding2D(1),
            layers.Conv2D(c4, 3, padding="same"),
            *block(),
            layers.ZeroPadding2D(1),
            layers.Conv2D(c4, 3, padding="same"),
            *block(),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dense(d1),
            *block(),
            layers.Dropout(0.5),
            layers.Dense(d2),
            *block(),
            layers.Dropout(0.5),
            layers.Dense(10),
            layers.BatchNormalization(),
        ]
    )


def alexnet_small(l2: float = 0.0) -> keras.Model:
    return alexnet(1 / 8, l2)


def line() -> keras.Model:
    return keras.Sequential([keras.Input((1,)), layers.Dense(1)])
