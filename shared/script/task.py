"""What a worker does for a `script` job, on either side."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.script.gradients import GradientPath, gradient_path
from twinrun.shared.script.log import ScriptLog
from twinrun.shared.script.mapping import UnmappedError
from twinrun.shared.script.reply import ScriptReply
from twinrun.shared.script.running import ScriptRun, Watcher
from twinrun.shared.script.tape import UnsupportedLossError

TakeSteps = Callable[[ScriptLog, GradientPath], ScriptReply]


def observe_and_step(job: Job, run: ScriptRun, watcher: Watcher, steps: TakeSteps) -> ScriptReply:
    """Runs the script. If it has a twin, rank 0 then goes on alone with `steps`."""
    logs = run.follow(watcher)
    reply = ScriptReply()
    if len(job.config.script.sides) > 1 and not any(log.obstacle for log in logs):
        reply = _stepped(logs, steps)
    return replace(reply, code_sha256=run.factories.hashes())


def _stepped(logs: list[ScriptLog], steps: TakeSteps) -> ScriptReply:
    path = gradient_path(logs)
    if logs[0].replays_step:
        path = GradientPath()
    if not path:
        return ScriptReply(
            obstacle="it changes its gradients before the update in another way than by a factor, "
            "or by clipping their global norm, each one's norm or their values"
        )
    # A sum over the workers is named by their own stage.
    path = replace(path, factor=1.0) if np.isclose(path.factor, len(logs)) else path
    try:
        return steps(logs[0], path)
    except (UnmappedError, UnsupportedLossError) as error:
        return ScriptReply(obstacle=str(error))
    except Float64UnavailableError:
        raise
    except InputError as error:
        return ScriptReply(error=str(error))
