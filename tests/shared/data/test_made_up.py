"""Inputs and targets made from a signature."""

import numpy as np

from runners.launch.agent import Agent
from twinrun.shared.config.loading import load
from twinrun.shared.data.made_up import InputSpec, Signature, TargetSpec, made_up
from twinrun.shared.records import from_json, to_json

SIGNATURE = Signature(
    {"words": InputSpec((6,), "ids", 5), "pixels": InputSpec((2, 2, 1), "bytes")},
    [TargetSpec((6, 3), "labels"), TargetSpec((4,), "distribution")],
)


def test_sequences_are_padded_at_the_end_and_never_empty():
    words = made_up(SIGNATURE).train.inputs["words"]
    assert set(np.unique(words)) == set(range(5))
    assert set((words > 0).sum(axis=1)) == set(range(1, 7))
    assert (np.diff((words > 0).astype(int)) <= 0).all()


def test_another_host_makes_the_same_samples_from_the_signature():
    sent = from_json(Signature, to_json(SIGNATURE))
    found = Agent().fingerprint(load(["data.name=null"]), [], signature=sent)
    assert found["the data's hash"] == made_up(SIGNATURE).sha256
