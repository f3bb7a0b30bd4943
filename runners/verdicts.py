"""The verdicts of `check` and `compare`, worst first, and their exit statuses."""

from collections.abc import Iterable

from twinrun.shared.errors import ExitStatus

STATUS = {
    "fail": ExitStatus.PARITY_FAILED,
    "inconclusive": ExitStatus.INCONCLUSIVE,
    "pass": ExitStatus.OK,
}


def overall(verdicts: Iterable[str]) -> str:
    """The worst of the verdicts, or inconclusive if there are none."""
    return min(verdicts, key=list(STATUS).index, default="inconclusive")
