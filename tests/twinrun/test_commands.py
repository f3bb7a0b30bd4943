"""What the Python API takes as an argument, and what it says of the rest."""

from pathlib import Path

import numpy as np
import pytest

import twinrun
from twinrun._commands import _as_arguments

CIRCULAR: list[object] = []
CIRCULAR.append(CIRCULAR)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"tf": object()}}, r"^model\.tf .*type object.*\{'tf': 'file\.py:function'\}"),
        ({"loss": {"torch": print}}, r"^loss\.torch .*loss=\{'torch': 'file\.py:function'\}"),
        ({"optimizer": int}, r"^optimizer .*file\.py:function"),
        ({"data": {"path": np.zeros(3)}}, r"^data\.path .*ndarray.*numpy\.savez"),
        ({"frameworks": {"tf", "torch"}}, r"^frameworks .*type set.*a list"),
        ({"model": {"args": {"sizes": [1, {"a": b""}]}}}, r"^model\.args\.sizes .*type bytes"),
        ({"model": {"args": {"loop": CIRCULAR}}}, r"^model\.args\.loop .*Circular"),
        ({"name": "a\0b"}, "name=.*no NUL"),
        ({"model": {"args": {"table": [0.5] * 50_000}}}, r"model\.args\.table=.*in a file"),
    ],
)
def test_a_value_that_cannot_be_passed_is_named(settings, message):
    with pytest.raises(twinrun.InputError, match=message):
        twinrun.check(**settings)


@pytest.mark.parametrize("command", [twinrun.run, twinrun.compare, twinrun.check])
@pytest.mark.parametrize("argument", [print, {"seed": 1}, ["seed=1"], np.zeros(3)])
def test_a_positional_object_is_refused(command, argument):
    with pytest.raises(twinrun.InputError, match=f"is of type {type(argument).__name__}. Pass"):
        command(argument)


def test_numpy_numbers_and_paths_are_passed_as_plain_ones():
    settings = {"seed": np.int64(3), "a": {"lr": np.float32(0.5), "files": [Path("x"), True, None]}}
    assert list(_as_arguments(settings)) == ["seed=3", "a.lr=0.5", 'a.files=["x", true, null]']
