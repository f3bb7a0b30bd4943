"""Loads pip's cuSOLVER, which TensorFlow 2.21 does not find by itself.

`libtensorflow_framework.so` opens each CUDA library by name, and its RUNPATH lists the folders of
all but this one. If one is missing, TensorFlow lists no GPU.
"""

import ctypes
from importlib import metadata

from twinrun.shared.errors import InputError

_PACKAGE = "nvidia-cusolver-cu12"
_LIBRARY = "nvidia/cusolver/lib/libcusolver.so.11"


def load_cusolver() -> None:
    """Call this before TensorFlow first lists its devices. It then finds the library loaded."""
    try:
        library = metadata.distribution(_PACKAGE).locate_file(_LIBRARY)
    except metadata.PackageNotFoundError:  # CUDA is the system's, where the loader does look.
        return
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise InputError(
            f"TensorFlow needs cuSOLVER for a GPU, and it does not load: {error}. "
            "Install tensorflow[and-cuda] again for python.tf, or set layout.device=cpu."
        ) from None
