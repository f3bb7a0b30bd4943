import numpy as np
import pytest

from tests.shared.parity.scripts.logs import LABELS, TRAIN, causes, channels_first, compared, run
from twinrun.shared.script import samples


def flipped(images, draw):
    return np.where(draw.random((len(images), 1, 1, 1)) < 0.5, images[:, :, ::-1], images)


def noisy(deviation):
    return lambda images, draw: images + draw.normal(0, deviation, images.shape).astype("float32")


def standardized(images):
    return channels_first((images - [0.1, 0.2, 0.3]) / [0.5, 0.25, 0.125])


def oversampled(rows, draw):
    chances = 1 + 8 * (LABELS[rows] == 3)
    return draw.choice(rows, len(rows), p=chances / chances.sum())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "both",
    [{}, {"drop_last": True}, {"augment": flipped}, {"augment": noisy(0.1)}, {"epochs": 1}],
)
def test_twins_that_shuffle_and_augment_with_other_draws_agree(tmp_path, both, seed):
    evidence = compared(*(run(tmp_path, side, seed=seed, **both) for side in ("tf", "torch")))
    assert not (causes(evidence) or evidence.doubts)
    assert ("statistics" in evidence.notes) == ("augment" in both)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: channels_first(x).reshape(len(x), -1),
        lambda x: x.reshape(len(x), -1),
        lambda x: channels_first(x * 255 / np.float32(255)).astype("float64"),
    ],
)
def test_another_layout_or_rounding_is_no_difference(tmp_path, prepare):
    assert not causes(compared(run(tmp_path, "tf"), run(tmp_path, "torch", prepare=prepare)))


@pytest.mark.parametrize(
    ("fault", "kinds", "said"),
    [
        ({"prepare": lambda x: channels_first(x) * 255}, "input_scale", "times 255"),
        ({"prepare": lambda x: channels_first(x) * 255 / 256}, "input_scale", "divided by 1.0039"),
        ({"prepare": lambda x: channels_first(x) - 0.5}, "input_scale", "offset of -0.5"),
        ({"prepare": standardized}, "input_scale", "times [2, 4, 8]"),
        ({"prepare": lambda x: channels_first(x[..., ::-1])}, "channel_order", "BGR"),
        ({"prepare": lambda x: x.reshape(-1, 3, 24, 20)}, "input_reshape", "permute"),
        ({"prepare": lambda x: channels_first(x) ** 1.1}, "input_values", "no mere scale"),
        ({"labels": np.roll(LABELS, 1)}, "labels", "out of step"),
        ({"labels": (LABELS + 1) % 10}, "label_numbers", "numbered otherwise"),
        ({"size": 64}, "batch_size", "32 in tf and 64 in torch"),
        ({"drop_last": True}, "last_batch", "20 samples"),
        ({"drop_last": True, "order": lambda r, _: r}, "last_batch shuffling", "torch drops"),
        ({"order": lambda rows, _: rows[::-1]}, "shuffling", "torch does not shuffle"),
        ({"rows": TRAIN[:400]}, "samples", "tf trains on 100 samples"),
        ({"rows": np.arange(520)}, "samples leak", "20 of the validation samples"),
        ({"held_out": np.arange(500, 700)[::2] - 500}, "", ""),
        ({"augment": flipped}, "augmentation", "torch augments"),
        ({"order": oversampled}, "sampling", "other frequencies"),
        ({"epochs": 3}, "run_length", "64 in tf and 48 in torch"),
    ],
)
def test_a_fault_is_named(tmp_path, fault, kinds, said):
    found = causes(compared(run(tmp_path, "tf"), run(tmp_path, "torch", **fault)))
    assert found.keys() == set(kinds.split())
    assert said in " ".join(found.values())


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"augment": noisy(0.3)}, "augmentation"),
        ({"prepare": lambda x: channels_first(x) * 255}, "augmentation"),
        ({"labels": np.where(np.arange(700) < 500, np.roll(LABELS, 1), LABELS)}, "labels"),
        ({"order": lambda rows, _: rows}, "shuffling"),
        ({"rows": TRAIN[:436]}, "samples"),
    ],
)
def test_a_fault_shows_through_augmentation(tmp_path, fault, kind):
    keras = run(tmp_path, "tf", augment=noisy(0.1))
    assert kind in causes(
        compared(keras, run(tmp_path, "torch", **{"augment": noisy(0.1)} | fault))
    )


@pytest.mark.parametrize("filled", [lambda x: np.where(x > 0.1, x, 0), np.square])
def test_one_column_with_other_values_is_not_taken_for_another_split(tmp_path, filled):
    def table(images):
        return images.reshape(len(images), 6, -1).mean(axis=2) ** 2

    def changed(images):
        rows = table(images)
        rows[:, 2] = filled(rows[:, 2] - 0.04) + 0.04
        return rows

    keras = run(tmp_path, "tf", prepare=table)
    found = causes(compared(keras, run(tmp_path, "torch", prepare=changed)))
    assert list(found) == ["input_values"] and "column 2" in found["input_values"]
    assert "samples" in causes(
        compared(keras, run(tmp_path, "torch", prepare=table, rows=TRAIN + 9))
    )


def test_a_flip_on_one_side_shows_when_few_samples_can_be_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_MAX_KEPT_VALUES", 200_000)
    keras = run(tmp_path, "tf", augment=flipped)
    assert "only tf augments" in causes(compared(keras, run(tmp_path, "torch")))["augmentation"]
    assert not causes(compared(keras, run(tmp_path, "torch", augment=flipped)))


def test_a_last_batch_that_was_not_read_is_not_judged(tmp_path, monkeypatch):
    keras = run(tmp_path, "tf")
    monkeypatch.setattr(samples, "MAX_SAMPLES", 200)
    evidence = compared(keras, run(tmp_path, "torch"))
    assert not causes(evidence)
    assert "an epoch's last batch" in evidence.not_looked_at


def test_one_epoch_of_other_samples_is_no_pass(tmp_path):
    keras = run(tmp_path, "tf", epochs=1, rows=TRAIN[:250])
    evidence = compared(keras, run(tmp_path, "torch", epochs=1, rows=TRAIN[250:]))
    assert [each.kind for each in evidence.doubts] == ["samples"]
