"""Every private name of Keras and TensorFlow that twinrun uses, and all that differs between
Keras 3 and Keras 2. `keras3.py` and `keras2.py` define the same names. A missing one raises."""

from typing import TYPE_CHECKING

import keras

from tf_impl.compat.common import *  # noqa: F403

if TYPE_CHECKING or keras.__name__ == "keras":
    from tf_impl.compat.keras3 import *  # noqa: F403
else:
    from tf_impl.compat.keras2 import *  # noqa: F403
