import numpy as np
import pytest

from twinrun.shared.script.log import LOSS, OTHER_METRIC, UNKNOWN_METRIC
from twinrun.shared.script.loss_history import WHOLE, LossHistory

TRAINING = np.array([2.31, 2.27, 2.36, 2.29])
VALIDATION = np.array([2.33, 2.28, 2.32])
SIZES = np.array([32, 32, 7])


def history_of(names=(WHOLE, "cross_entropy"), workers=1):
    """Two epochs, of which only the second counts. `names` are those of the evaluation's losses."""
    history = LossHistory(workers)
    for scale in (3, 1):
        for data, losses, sizes, each in (
            ("training", TRAINING, [32] * 4, (WHOLE, "cross_entropy")),
            ("validation", VALIDATION, SIZES, names),
        ):
            for loss, size in zip(losses, sizes, strict=True):
                history.begin_batch()
                history.file_batch(data)
                for name in each:
                    history.add(name, loss * scale, size)
    return history


@pytest.mark.parametrize("names", [[WHOLE], ["cross_entropy"]])
@pytest.mark.parametrize(
    ("value", "found"),
    [
        (VALIDATION.mean(), {"metric": LOSS, "data": "validation"}),
        (VALIDATION.sum(), {"metric": LOSS, "data": "validation"}),
        (np.average(VALIDATION, weights=SIZES), {"metric": LOSS, "data": "validation"}),
        (TRAINING.mean(), {"metric": LOSS, "data": "training"}),
        (TRAINING[-1], {"metric": LOSS, "data": "training"}),
        (2.3, {}),
        (np.nan, {}),
        (0.11, {"metric": OTHER_METRIC}),
        (-VALIDATION.mean(), {"metric": OTHER_METRIC}),
    ],
)
def test_a_value_is_told_by_the_epochs_losses(names, value, found):
    assert history_of(names).identify(value) == found


@pytest.mark.parametrize("unseen", [{"names": ()}, {"names": ["l1_loss"]}, {"workers": 2}])
def test_without_the_whole_evaluations_loss_no_value_is_another_metric(unseen):
    history = history_of(**unseen)
    assert history.identify(0.11) == {"metric": UNKNOWN_METRIC}
    assert history.identify(2.35) == {}


def test_a_loss_function_that_training_lacks_is_a_metric():
    assert history_of(["l1_loss"]).identify(VALIDATION.mean()) == {}
