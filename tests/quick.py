"""A pytest plugin that tells the tests that launch workers from those of `make test-quick`.

A test gets the `launcher` marker if it uses a fixture that keeps workers, or if its code leads to a
helper that runs a command. A test that launches in some other way fails until it is marked by hand.
"""

import inspect
import os
import re
import sys

import pytest

from tests import support

_FIXTURES = {"_forking", "slurm", "hosts"}
"""Every fixture with warm workers depends on `_forking`."""
_HELPERS = {inspect.unwrap(helper) for helper in (support.twinrun, support.started)}
_LAUNCHES = re.compile(
    r"(-m runners\.|-m runners |bin/twinrun )"
    r"(worker|run|compare|check|bench|convert|port|export|doctor)\b"
    r"|warm_worker\.py"
    r"|^\S*\b(horovodrun|mpirun|mpiexec|torchrun|srun|sbatch)\S* "
)
_running_unmarked = False


def _global_names(code):
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _global_names(constant)


def _leads_to_a_helper(function, seen):
    """Follows the functions and fixtures of the test suite that `function` names."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function in seen:
        return False
    if function in _HELPERS:
        return True
    if not function.__code__.co_filename.startswith(str(support.ROOT / "tests")):
        return False
    seen.add(function)
    names = {*_global_names(function.__code__), *inspect.signature(function).parameters}
    named = [function.__globals__.get(name) for name in names]
    return any(_leads_to_a_helper(each, seen) for each in named if callable(each))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    for item in items:
        if _FIXTURES & set(item.fixturenames) or _leads_to_a_helper(item.function, set()):
            item.add_marker(pytest.mark.launcher)


def pytest_runtest_setup(item):
    global _running_unmarked
    _running_unmarked = not item.get_closest_marker("launcher")


def _refuse_to_launch(event, details):
    if event == "subprocess.Popen" and _running_unmarked:
        command = " ".join(map(os.fsdecode, details[1]))
        if _LAUNCHES.search(command) and not command.endswith(" --help"):
            pytest.fail(f"Mark this test with pytest.mark.launcher, since it starts: {command}")


sys.addaudithook(_refuse_to_launch)
