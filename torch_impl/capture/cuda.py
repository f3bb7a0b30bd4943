"""All of capture's calls to the device. The tests put a replay on the CPU in their place."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def is_usable(device: torch.device) -> bool:
    return device.type == "cuda"


def leave_default_stream() -> None:
    """No graph can be captured on it, and the warm-up must use the stream of the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(stream)


def capture(function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
    """Captures `function`, which runs no kernel. Returns its result, and what fills that in."""
    graph = torch.cuda.CUDAGraph()
    # Horovod's and NCCL's threads go on calling CUDA meanwhile.
    with torch.cuda.graph(
        graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
    ):
        result = function()
    return result, graph.replay
