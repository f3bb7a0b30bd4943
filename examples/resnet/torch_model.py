"""The port, mended."""

from torch import Tensor, nn

from torch_impl.layers import BatchNorm


def convolution(channels: int, filters: int, size: int, stride: int = 1) -> nn.Module:
    """With Keras's `same` padding for an input of even size, and then BatchNorm."""
    total = max(size - stride, 0)
    before, after = total // 2, total - total // 2
    return nn.Sequential(
        nn.ZeroPad2d((before, after, before, after)),
        nn.Conv2d(channels, filters, size, stride, bias=False),
        BatchNorm(filters, momentum=0.9),
    )


class Block(nn.Module):
    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__()
        self.shortcut = convolution(channels, filters, 1, stride) if stride > 1 else nn.Identity()
        self.first = convolution(channels, filters, 3, stride)
        self.second = convolution(filters, filters, 3)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.second(self.first(x).relu())).relu()


def build() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        Block(8, 8, 1),
        Block(8, 16, 2),
        Block(16, 32, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32, 10),
    )
