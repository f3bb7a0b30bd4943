"""One emitter for each Keras layer and operation. Importing a module here registers its own."""

from twinrun.shared.port.emitters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    core,
    indexing,
    losses,
    normalization,
    pooling,
    recurrent,
    regularization,
    reshaping,
)
from twinrun.shared.port.emitters.registry import LAYERS, emit

__all__ = ["LAYERS", "emit"]
