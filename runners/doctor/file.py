"""The one file that the doctor writes, which a user may send to others."""

import os
import re
from contextlib import suppress
from pathlib import Path

from runners import output
from runners.doctor.result import DoctorResult
from twinrun.shared.config.schema import Config
from twinrun.shared.errors import InputError
from twinrun.shared.files import read_json, tail_of, write_json
from twinrun.shared.records import to_json

_DEFAULT_NAME = "twinrun-doctor.json"
_LARGEST_BYTES = 2**26
_TAIL_CHARACTERS = 4000
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE|JWT", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""A shorter value, such as `1`, would be found all over a log."""


def choose(config: Config) -> Path:
    """Where to write. Raises if something is there that is not an earlier file of the doctor's."""
    path = Path(config.out or _DEFAULT_NAME).absolute()
    with output.writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file, which the doctor writes. Set out=FILE.")
        if path.exists() and not config.overwrite and not _is_the_doctors(path):
            raise InputError(
                f"{path} is in the way, and `twinrun doctor` did not write it. "
                "Choose another out, or add overwrite=true."
            )
    return Path(os.path.realpath(path))


def save(path: Path, result: DoctorResult) -> None:
    with output.writing(path):
        write_json(path, to_json(result))


def log_tails(folder: Path) -> dict[str, str]:
    """The end of each log under `folder`."""
    # Cut last, or a secret that the cut halves would not be recognized.
    return {
        str(log.relative_to(folder)): redacted(tail_of(log, 2**20))[-_TAIL_CHARACTERS:]
        for log in sorted(folder.rglob("*.log"))
    }


def redacted(text: str) -> str:
    """`text` without the values of variables that are named like secrets, or a URL's password."""
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[removed]")
    return re.sub(r"(?<=://)[^/\s@]+@", "[removed]@", text)


def _is_the_doctors(path: Path) -> bool:
    with suppress(ValueError, RecursionError):
        found = read_json(path) if path.stat().st_size <= _LARGEST_BYTES else None
        if isinstance(found, dict) and "format_version" in found:
            return found.get("command") == DoctorResult.command
    return False
