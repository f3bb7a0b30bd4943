from dataclasses import replace

import numpy as np

from tests.shared.parity.traces import (
    RUN_LENGTH,
    Network,
    check,
    cross_entropy,
    failure,
    traces_of,
    verdict_on,
)
from twinrun.shared.model.recipe import Unexecuted
from twinrun.shared.parity.measures import STAGES
from twinrun.shared.parity.verdict import Verdict
from twinrun.shared.records import from_json, to_json


def test_equal_traces_pass_and_every_stage_that_measures_has_measured():
    verdict = check("model.init=own")
    assert (verdict.verdict, verdict.worst_ratio) == ("pass", 0)
    of_scripts = {"data", "loop", "workers"}
    assert {each.stage for each in verdict.measures} == set(STAGES) - {"settings"} - of_scripts
    assert from_json(Verdict, to_json(verdict)) == verdict


def test_agreement_is_no_pass_when_nothing_is_learned():
    verdict = check(reference=Network(rates=np.zeros(RUN_LENGTH)))
    assert verdict.verdict == "inconclusive"
    assert verdict.reason.startswith("Nothing was learned")


def test_nan_is_a_failure():
    assert failure(check(loss=lambda *_: np.nan)) == ("loss", "not_finite")


def test_code_that_was_not_executed_rules_out_a_pass_and_excuses_only_its_own_stages():
    gap = Unexecuted("train_step {of yours}", "Give a factory.", ["loss"])
    info = {"recipe": replace(Network().model_info().recipe, unexecuted=[gap])}
    assert check(info=info).reason == gap.words
    assert check(info=info, loss=lambda x, y: 2 * cross_entropy(x, y)).verdict == "inconclusive"
    assert failure(check(info=info, follows="torch")) == ("update", "optimizer_epsilon")


def test_the_candidates_noise_cannot_widen_a_tolerance():
    traces = traces_of(epsilon=1.1e-3)
    measures = verdict_on(traces).measures
    for step in traces.candidate.steps:
        for noise in (step.forward.noise, step.backward.noise):
            noise.update(dict.fromkeys(noise, 1e9))
    assert verdict_on(traces).verdict == "fail"
    assert verdict_on(traces).measures == measures


def test_a_frameworks_warning_stays_as_it_is():
    warning = "dense_1 has {0} and {candidate}"
    assert check(info={"warnings": [warning]}).warnings == [f"torch warns: {warning}"]
