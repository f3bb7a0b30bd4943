"""Advice for users whose code was written for Horovod, TensorFlow 1 or Keras 2."""

import re
import sys

from twinrun.shared.errors import InputError

KERAS_2_EXTRA = "tf_keras (pip install 'twinrun[keras2]')"
_PLAIN_OPTIMIZER = (
    "Return the plain optimizer, without hvd.init or hvd.DistributedOptimizer: "
    "twinrun combines the gradients itself."
)
_ADVICE = {
    r"[Hh]orovod|hvd\.": _PLAIN_OPTIMIZER,
    r"tensorflow\.contrib|disable_(v2|eager)|not compatible with eager execution"
    r"|'tensorflow(\._api[\w.]*)?' has no attribute": (
        "This looks like TensorFlow 1 code. Pass a function that builds a keras.Model without "
        "sessions, placeholders or tf.contrib."
    ),
    r"No module named '(tensorflow\.)?keras\.(layers\.|engine|utils\.)": (
        "This looks like Keras 2 code that imports Keras's inner modules. Import the same names "
        "from keras.layers, keras.models or keras.utils. To keep Keras 2's behaviour, add "
        f"model.keras=2, which needs {KERAS_2_EXTRA}."
    ),
}
_KERAS_2_CODE = (
    r"tf_keras|No module named '(tensorflow\.)?keras\.|cannot import name .* from '.*keras"
    r"|optimizers\.legacy|not recognized: \{'lr'|KerasTensor cannot be used as input"
    r"|module '[\w.]*keras[\w.]*' has no attribute|Unrecognized keyword arguments"
)
_SCRIPT_ADVICE = {
    r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'": "Set layout.workers to 2 or more.",
    r"'Variable' object has no attribute 'ref'|'keras.backend' has no attribute": (
        "This needs Keras 2, as Horovod's Keras callbacks do. Run it with model.keras=2, which "
        f"needs {KERAS_2_EXTRA}."
    ),
}


def advice_for_script(traceback: str) -> str:
    """As `advice_for`, for a whole script."""
    return advice_for(traceback, _SCRIPT_ADVICE)


def advice_for(traceback: str, by_pattern: dict[str, str] = _ADVICE) -> str:
    """A line to add below a user's traceback, or nothing."""
    text = "\n".join(line for line in traceback.splitlines() if 'File "' not in line)
    advice = dict(by_pattern)
    if getattr(sys.modules.get("keras"), "__name__", None) == "tf_keras":
        advice[r"keras"] = "This ran under Keras 2. If it is Keras 3 code, set model.keras=3."
    else:
        advice[_KERAS_2_CODE] = (
            f"This may be Keras 2 code. Run it with model.keras=2, which needs {KERAS_2_EXTRA}."
        )
    return next((f"\n{advice[pattern]}" for pattern in advice if re.search(pattern, text)), "")


def is_horovod_wrapper(kind: type) -> bool:
    """Horovod's wrapper takes the wrapped class's name, so only its methods identify it."""
    return any("horovod" in str(getattr(each, "__module__", "")) for each in vars(kind).values())


def refuse_horovod_wrapper(key: str, optimizer: object) -> None:
    if is_horovod_wrapper(type(optimizer)):
        raise InputError(f"{key} gives an optimizer wrapped for Horovod. {_PLAIN_OPTIMIZER}")
