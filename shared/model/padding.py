"""How much Keras pads or crops one axis of a convolution or a pooling, before and after."""

import math


def span_of(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def padding_of(mode: str, length: int | None, span: int, stride: int) -> list[int]:
    """An unknown length counts as a multiple of the stride."""
    length = length or stride
    total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
    return {"same": [total // 2, total - total // 2], "causal": [span - 1, 0]}.get(mode, [0, 0])


def cropping_of(mode: str, output_padding: int | None, span: int, stride: int) -> list[int]:
    """What a transposed convolution takes off its full output. A negative amount is added."""
    if mode == "same":
        total = span - stride if output_padding is None else span // 2 * 2 - output_padding
    else:
        total = min(span - stride, 0) if output_padding is None else -output_padding
    before = max(total, 0) // 2
    return [before, total - before]
