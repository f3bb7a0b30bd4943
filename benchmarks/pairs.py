"""The Keras models and ports whose checks are timed. Each imports its framework when called."""

from typing import Any


def small_keras() -> Any:
    import keras
    from keras import layers

    hidden = layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(2), layers.Dropout(0.25)
    return keras.Sequential([keras.Input((28, 28, 1)), *hidden, layers.Flatten(), layers.Dense(10)])


def small_torch() -> Any:
    from torch import nn

    hidden = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(8 * 13 * 13, 10))


def mobilenet_keras() -> Any:
    import keras

    return keras.applications.MobileNetV2(weights=None, input_shape=(32, 32, 3), classes=10)


def mobilenet_torch() -> Any:
    """torchvision's, with Keras's BatchNorm and its padding of strided convolutions."""
    import torchvision
    from torch import nn

    from torch_impl.layers import BatchNorm

    model = torchvision.models.mobilenet_v2(
        num_classes=10, dropout=0.0, norm_layer=lambda width: BatchNorm(width, momentum=0.999)
    )
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module.stride == (2, 2):
            module.padding = 0, 0
            module.register_forward_pre_hook(lambda _, x: nn.functional.pad(x[0], (0, 1, 0, 1)))
    return model


def resnet_keras() -> Any:
    import keras

    return keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)


def resnet_torch() -> Any:
    """torchvision's, which has other strides and biases, so that its check is refused."""
    import torchvision

    return torchvision.models.resnet50(num_classes=10)
