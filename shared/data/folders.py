"""Listing a folder, and telling its training split from its evaluation split by name."""

import re
from pathlib import Path

from twinrun.shared.data.samples import quoted
from twinrun.shared.errors import InputError

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_TRAIN_WORDS = ("train", "training")
_EVAL_WORDS = ("test", "testing", "val", "valid", "validation", "eval")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, sorted, without hidden files and those that operating systems add."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    return sorted(entry for entry in entries if entry.name.lower() not in _CLUTTER)


def by_split(entries: list[Path]) -> list[Path]:
    """The entry named for training, then the one named for evaluation; as many as there are."""
    train, evaluation = (_named(entries, words) for words in (_TRAIN_WORDS, _EVAL_WORDS))
    if not train or train == evaluation:
        return []
    for candidates in (train, evaluation):
        if len(candidates) > 1:
            raise InputError(
                f"{candidates[0].parent} has several candidates for one split: "
                f"{quoted(entry.name for entry in candidates)}. Move all but one away."
            )
    return train + evaluation


def _named(entries: list[Path], words: tuple[str, ...]) -> list[Path]:
    for word in words:
        if found := [e for e in entries if word in re.split(r"[^a-z]+", e.name.lower())]:
            return found
    return []
