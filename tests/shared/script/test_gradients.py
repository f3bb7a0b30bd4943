import numpy as np
import pytest

from twinrun.shared.script.gradients import GradientPath, gradient_path
from twinrun.shared.script.log import ScriptLog
from twinrun.shared.script.monitor import PROBE_SCALES, Monitor
from twinrun.shared.script.updates import UpdateProbe

SHAPES = (40, 30), (30,), (30, 2)


def norm_of(tensors):
    return np.sqrt(sum(np.square(each).sum() for each in tensors))


def logs_of(change, workers, seed):
    """`change` makes what the optimizer gets of the workers' mean gradients."""
    draw = np.random.default_rng(seed)
    weights = [np.zeros(shape) for shape in SHAPES]
    monitors = [Monitor(ScriptLog(side="torch")) for _ in range(workers)]
    probes = [UpdateProbe(each, lambda: weights, lambda _: None) for each in monitors]
    size = 10 ** draw.uniform(-3, 0)
    for scale in PROBE_SCALES:
        local = [[scale * size * draw.normal(size=shape) for shape in SHAPES] for _ in probes]
        given = change([np.mean(each, axis=0) for each in zip(*local, strict=True)])
        for probe, gradients in zip(probes, local, strict=True):
            for index, gradient in enumerate(gradients):
                probe.add_gradient(index, gradient)
            probe.updated([each.astype(np.float32) for each in given], scale)
    return [each.log for each in monitors]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("change", "path"),
    [
        (list, GradientPath()),
        (lambda all_: [x / 3 for x in all_], GradientPath(1 / 3)),
        (lambda all_: [x.clip(-0.5, 0.5) for x in all_], GradientPath(1, ("clipvalue", 0.5))),
        (
            lambda all_: [x * min(1, 2 / norm_of([x])) for x in all_],
            GradientPath(1, ("clipnorm", 2)),
        ),
        (
            lambda all_: [x * min(0.25, 5 / norm_of(all_)) for x in all_],
            GradientPath(0.25, ("global_clipnorm", 5)),
        ),
        (lambda all_: [x / norm_of(all_) for x in all_], None),
        (lambda all_: [all_[0] * 0, *all_[1:]], None),
        (lambda all_: [x - x.mean() for x in all_], None),
        (lambda all_: [x + 1e-4 for x in all_], None),
        (lambda all_: [-x for x in all_], None),
    ],
)
def test_only_a_factor_and_a_clip_explain_the_gradients(change, path, workers, seed):
    assert gradient_path(logs_of(change, workers, seed)) == path
