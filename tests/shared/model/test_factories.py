"""A user's modules that have the names of twinrun's packages."""

import importlib
import sys

import pytest

from twinrun.shared.model.factories import Factories


@pytest.mark.parametrize("package", ["runners", "tf_impl", "torch_impl"])
@pytest.mark.parametrize(
    ("file", "module"),
    [("{}.py", "{}"), ("{}/__init__.py", "{}"), ("{}/sizes.py", "{}.sizes")],
)
def test_a_users_module_replaces_twinruns_in_factories_only(
    tmp_path, monkeypatch, package, file, module
):
    twinruns = importlib.import_module(package)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = tmp_path / file.format(package)
    source.parent.mkdir(exist_ok=True)
    source.write_text("CALLS = []")
    (tmp_path / "counting.py").write_text(
        f"def count():\n    from {module.format(package)} import CALLS\n"
        "    CALLS.append(1)\n    return len(CALLS)"
    )
    factories = Factories()
    for count in (1, 2):
        assert factories.call("model.torch", f"{tmp_path}/counting.py:count") == count
        assert importlib.import_module(package) is twinruns
    assert str(source) in factories.hashes()
