import pytest

from twinrun.shared.script.source import may_set_rate_by_hand, may_stop_by_hand


@pytest.mark.parametrize(
    ("source", "stops", "sets_rate"),
    [
        ("if waited >= args.patience:\n    break", True, False),
        ("callbacks = [EarlyStopping(patience=3)]", False, False),
        ("ReduceLROnPlateau(optimizer, patience=2)  # no early stopping", False, False),
        ('group["lr"] *= 0.1', False, True),
        ("optimizer.learning_rate = 0.01", False, True),
        ("model.optimizer.learning_rate.assign(rate)", False, True),
        ('if group["lr"] == 0: print(optimizer.lr)', False, False),
        ('# group["lr"] = 0.1', False, False),
    ],
)
def test_what_a_script_does_by_hand_is_read_from_its_code(source, stops, sets_rate):
    assert (may_stop_by_hand(source), may_set_rate_by_hand(source)) == (stops, sets_rate)
