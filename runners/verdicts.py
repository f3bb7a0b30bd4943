"""The three verdicts."""

from collections.abc import Iterable

from twinrun.shared.errors import ExitStatus

STATUS = {
    "fail": ExitStatus.PARITY_FAILED,
    "inconclusive": ExitStatus.INCONCLUSIVE,
    "pass": ExitStatus.OK,
}


def overall(verdicts: Iterable[str]) -> str:
    """The worst. With nothing to judge there is no pass."""
    return min(verdicts, key=list(STATUS).index, default="inconclusive")
