"""Formats a port's Python files with ruff, whatever settings lie around them."""

import subprocess
import sys

_LOCAL = 'lint.isort.known-first-party=["keras_compat", "model"]'
_NO_FOLDERS = "src=[]"
"""Otherwise a folder named `torch` where the command runs would change the order of imports."""


def formatted(source: str) -> str:
    """Without unused imports, with the rest sorted, and in ruff's default style."""
    fixes = (
        "check",
        "--select=F401,I",
        "--config",
        _LOCAL,
        "--config",
        _NO_FOLDERS,
        "--fix-only",
        "--exit-zero",
    )
    for arguments in (fixes, ("format",)):
        command = [
            sys.executable,
            "-P",
            "-m",
            "ruff",
            *arguments,
            "--isolated",
            "--no-cache",
            "-q",
            "-",
        ]
        done = subprocess.run(
            command, input=source, capture_output=True, encoding="utf-8", check=True
        )
        source = done.stdout
    return source
