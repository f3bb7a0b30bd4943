"""The families of `keras.applications`, with random weights and the smallest inputs they take."""

from collections.abc import Callable
from typing import Any

SIZES = {
    **dict.fromkeys(("VGG16", "ResNet50", "ResNet50V2"), 32),
    **dict.fromkeys(("MobileNet", "MobileNetV2", "MobileNetV3Small", "DenseNet121"), 32),
    **dict.fromkeys(("EfficientNetB0", "EfficientNetV2B0"), 32),
    **dict.fromkeys(("InceptionV3", "InceptionResNetV2"), 75),
    "Xception": 71,
    **dict.fromkeys(("NASNetMobile", "ConvNeXtTiny"), 32),
}


def __getattr__(name: str) -> Callable[[], Any]:
    """A factory for each name."""
    if name not in SIZES:
        raise AttributeError(name)

    def build() -> Any:
        import keras

        shape = SIZES[name], SIZES[name], 3
        return getattr(keras.applications, name)(weights=None, input_shape=shape, classes=10)

    return build
