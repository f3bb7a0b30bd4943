"""What a script's source suggests that it does by hand, where no hook can see it."""

import re

_NOT_BY_HAND = re.compile(r"(ReduceLROnPlateau|EarlyStopping)(\([^()]*\))?|#.*")
_STOPS = re.compile(r"patience|plateau|early.?stop", re.IGNORECASE)
_SETS_RATE = re.compile(
    r"(learning_rate|lr)\.assign|set_value\("
    r"""|(opt\w*\.(learning_rate|lr)|\[["']lr["']\]) *[*/]?=[^=]"""
)


def may_stop_by_hand(source: str) -> bool:
    return bool(_STOPS.search(_NOT_BY_HAND.sub("", source)))


def may_set_rate_by_hand(source: str) -> bool:
    return bool(_SETS_RATE.search(_NOT_BY_HAND.sub("", source)))
