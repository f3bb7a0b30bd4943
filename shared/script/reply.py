"""The reply to a `script` job."""

from dataclasses import dataclass, field

from twinrun.shared.parity.tracing.tracer import CheckReply
from twinrun.shared.script.mapping import Mapping


@dataclass(frozen=True, kw_only=True)
class ScriptReply:
    """Rank 0's reply to a `script` job. Each rank's log is in a file."""

    code_sha256: dict[str, str] = field(default_factory=dict)
    check: CheckReply | None = None
    """None if no steps were recorded or replayed."""
    obstacle: str = ""
    """Why they could not be, if the script is beyond what twinrun can take apart."""
    error: str = ""
    """Why they could not be, if it is an error with factories too."""
    mapping: Mapping = field(default_factory=dict)
    evaluation_loss_differs: bool | None = None
    """None if the two could not be compared."""
