"""Advice for users whose code was written for Horovod, TensorFlow 1 or Keras 2."""

import re

from twinrun.shared.errors import InputError

_PLAIN_OPTIMIZER = (
    "Return the plain optimizer, without hvd.init or hvd.DistributedOptimizer: "
    "twinrun combines the gradients itself."
)
_ADVICE = {
    r"[Hh]orovod|hvd\.": _PLAIN_OPTIMIZER,
    r"tensorflow\.contrib|disable_(v2|eager)|not compatible with eager execution"
    r"|'tensorflow(\._api[\w.]*)?' has no attribute": (
        "This looks like TensorFlow 1 code. Pass a function that builds a keras.Model with "
        "Keras 3, or a model saved as .keras or .h5."
    ),
    r"tf_keras|No module named '(tensorflow\.)?keras\.|cannot import name .* from '.*keras"
    r"|optimizers\.legacy|not recognized: \{'lr'": (
        "This looks like Keras 2 code. Update it to Keras 3, or save the model from Keras 2 with "
        "model.save('model.h5') and pass model.tf=model.h5."
    ),
}


def advice_for(traceback: str) -> str:
    """A line to add below a user's traceback, or nothing."""
    text = "\n".join(line for line in traceback.splitlines() if 'File "' not in line)
    return next((f"\n{_ADVICE[pattern]}" for pattern in _ADVICE if re.search(pattern, text)), "")


def refuse_horovod_wrapper(key: str, optimizer: object) -> None:
    # Horovod's wrapper takes the wrapped class's name, so only its methods identify it.
    members = vars(type(optimizer)).values()
    if any("horovod" in str(getattr(member, "__module__", "")) for member in members):
        raise InputError(f"{key} gives an optimizer wrapped for Horovod. {_PLAIN_OPTIMIZER}")
