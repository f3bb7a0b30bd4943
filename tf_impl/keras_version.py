"""Makes `import keras` and `tf.keras` give one Keras version, for the rest of the process."""

import importlib
import os
import sys


def activate(major: int) -> None:
    """Call this before TensorFlow, Keras or the rest of `tf_impl` is imported."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1" if major == 2 else "0"
    if major == 2 and "keras" not in sys.modules:
        # Horovod imports `keras` by that name, and so does code from before Keras 3.
        sys.modules["keras"] = importlib.import_module("tf_keras")
    if (loaded := sys.modules.get("keras")) and (loaded.__name__ == "tf_keras") != (major == 2):
        raise RuntimeError(f"This process has loaded another Keras than Keras {major}.")
