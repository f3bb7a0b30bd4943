"""twinrun from Python, for regression tests:

    def test_port():
        twinrun.check("model.tf=old.py:build", "model.torch=new.py:build").assert_parity()

Each function runs the command of its name in a process of its own, so a test's process loads no
framework. Settings are `key=value` strings, or keywords: `layout={"workers": 2}`.
"""

from twinrun._commands import (
    InputError,
    RunError,
    assert_parity,
    check,
    compare,
    convert,
    port,
    run,
)
from twinrun._results import (
    CheckResult,
    CompareResult,
    ConvertResult,
    Divergence,
    ParityError,
    PortResult,
    RunResult,
)

__all__ = [
    "CheckResult",
    "CompareResult",
    "ConvertResult",
    "Divergence",
    "InputError",
    "ParityError",
    "PortResult",
    "RunError",
    "RunResult",
    "assert_parity",
    "check",
    "compare",
    "convert",
    "port",
    "run",
]
