"""Scripts on two workers: Horovod in both frameworks, DDP, and Lightning's DDP."""

import pytest

from tests.verdicts import assert_fails, assert_passes
from twinrun.shared.errors import InputError

TWO = "layout.workers=2"


@pytest.mark.parametrize("torch", ["torch_horovod", "torch_ddp", "lit_trainer ddp"])
def test_a_right_port_passes(check_scripts, torch):
    assert_passes(check_scripts("keras_horovod", torch, TWO))


@pytest.mark.parametrize(
    ("torch", "kinds"),
    [
        (
            "torch_horovod no_broadcast no_set_epoch unscaled_rate",
            "no_broadcast set_epoch rate_scaling",
        ),
        ("torch_ddp same_shard not_averaged", "same_shard not_reduced"),
    ],
)
def test_each_fault_is_named(check_scripts, torch, kinds):
    assert_fails(check_scripts("keras_horovod", torch, TWO), kinds)


def test_horovods_optimizer_is_found_to_average_nothing_under_keras_3(check_scripts):
    result = check_scripts("keras_horovod wrapped", None, TWO)
    assert_fails(result, "not_reduced", "hvd.DistributedOptimizer averages nothing under Keras 3")


def test_a_script_may_not_start_workers_that_nothing_observes(check_scripts):
    with pytest.raises(InputError, match=r"Set layout\.workers"):
        check_scripts(None, "lit_trainer ddp")
