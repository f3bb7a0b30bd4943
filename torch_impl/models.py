"""The built-in PyTorch models. `tf_impl/models.py` holds their originals, line for line."""

from torch import nn

from torch_impl.layers import BatchNorm, Flatten


def mnist_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        Flatten(),
        nn.Linear(64 * 12 * 12, 128),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def fashion_cnn() -> nn.Module:
    def stage(channels: int, filters: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, filters, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(filters, filters, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ]

    return nn.Sequential(
        *stage(1, 32),
        *stage(32, 64),
        *stage(64, 128),
        Flatten(),
        nn.Linear(128 * 3 * 3, 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, 10),
    )


def alexnet(width: float = 1.0, l2: float = 0.0) -> nn.Module:
    """`width` scales every hidden layer; `l2` penalizes the first kernel."""
    c1, c2, c3, c4, d1, d2 = (round(n * width) for n in (96, 256, 512, 1024, 3072, 4096))
    first = nn.Conv2d(1, c1, 11, padding=5)

    def block(features: int) -> list[nn.Module]:
        return [BatchNorm(features), nn.ReLU(inplace=True)]

    model = nn.Sequential(
        first,
        *block(c1),
        nn.MaxPool2d(2),
        nn.Conv2d(c1, c2, 5, padding=2),
        *block(c2),
        nn.MaxPool2d(2),
        nn.ZeroPad2d(1),
        nn.Conv2d(c2, c3, 3, padding=1),
        *block(c3),
        nn.MaxPool2d(2),
        nn.ZeroPad2d(1),
        nn.Conv2d(c3, c4, 3, padding=1),
        *block(c4),
        nn.ZeroPad2d(1),
        nn.Conv2d(c4, c4, 3, padding=1),
        *block(c4),
        nn.MaxPool2d(2),
        Flatten(),
        nn.Linear(c4 * 4 * 4, d1),
        *block(d1),
        nn.Dropout(0.5),
        nn.Linear(d1, d2),
        *block(d2),
        nn.Dropout(0.5),
        nn.Linear(d2, 10),
        BatchNorm(10),
    )
    if l2:
        model.penalty = lambda: l2 * first.weight.square().sum()  # type: ignore[assignment]
    return model


def alexnet_small(l2: float = 0.0) -> nn.Module:
    return alexnet(1 / 8, l2)


def line() -> nn.Module:
    return nn.Sequential(nn.Linear(1, 1))
