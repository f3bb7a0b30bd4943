"""Whole scripts in each kind of loop, right and with faults. The stages have tests of their own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support import script, until_gone, wait_until
from tests.verdicts import assert_fails, assert_inconclusive, assert_passes
from twinrun.shared.errors import InputError


@pytest.mark.parametrize(
    ("keras", "torch"),
    [
        ("keras_fit", "torch_loop by_hand scale_inside"),
        ("keras_fit", "torch_loop halves workers"),
        ("keras_fit", "lit_trainer"),
        ("keras_fit py_dataset class_weight accumulate", "torch_loop class_weight accumulate"),
        ("keras_fit on_batch flip_layer", "torch_loop flip"),
        ("keras_tape", "torch_loop"),
    ],
)
def test_a_right_port_passes(check_scripts, keras, torch):
    assert_passes(check_scripts(keras, torch))


@pytest.mark.parametrize(
    ("words", "kinds", "said"),
    [
        (
            "unscaled no_shuffle no_zero_grad no_clip",
            "input_scale shuffling stale_gradients clipping",
            "times 255",
        ),
        (
            "reshape stays_in_eval scheduler_each_batch clamps",
            "input_reshape trains_in_eval_mode schedule",
            "from step 7",
        ),
        (
            "leak summed_loss no_eval_mode",
            "samples leak loss evaluates_in_train_mode",
            "summed and not averaged",
        ),
        (
            "eval_unscaled eval_loss clamps",
            "input_scale evaluation_loss weight_constraint",
            "the evaluation's inputs",
        ),
        ("late_zero_grad", "lost_gradients", "zero_grad"),
    ],
)
def test_each_fault_is_named(check_scripts, words, kinds, said):
    assert_fails(check_scripts("keras_fit", f"torch_loop {words}"), kinds, said)


@pytest.mark.parametrize(
    ("keras", "torch"),
    [("keras_tokens", "torch_tokens"), ("keras_tokens tape dense clip", "torch_tokens clip")],
)
def test_scripts_that_never_end_are_stopped_and_pass(check_scripts, keras, torch):
    result = check_scripts(keras, torch, "parity.accept=[initializers]")
    assert_passes(result, "initializers")
    assert "the run's length" in result["summary"] and "raised" not in str(result["warnings"])


def test_a_sparse_gradient_is_clipped_by_its_rows_to_the_scripts_own_limit(check_scripts):
    keys = "parity.accept=[initializers]"
    result = check_scripts("keras_tokens tape clip", "torch_tokens clip", keys)
    assert_fails(result, "sparse_updates")


def test_a_loss_that_changes_in_a_later_epoch_gets_no_verdict(check_scripts):
    assert_inconclusive(check_scripts(None, "torch_tokens later_penalty"), "changes its loss")


def test_a_rate_is_compared_long_after_the_steps_that_ran(check_scripts):
    result = check_scripts("keras_fit generator late_drop", "torch_loop no_late_drop")
    assert_fails(result, "schedule", "at step 181")


def test_a_plateau_rule_is_compared_by_its_settings_under_keras_2(check_scripts):
    result = check_scripts("keras_fit tf_data plateau", "torch_loop patience", "model.keras=2")
    assert_fails(result, "plateau", "2 in tf and 6 in torch")


def test_stopping_rules_must_follow_the_same_data(check_scripts):
    assert_passes(check_scripts("keras_fit plateau", "lit_trainer plateau"))
    result = check_scripts("keras_fit plateau", "lit_trainer plateau on_training")
    assert_fails(result, "early_stopping plateau", "validation in tf and training in torch")


def test_stopping_rules_must_follow_the_same_metric(check_scripts):
    result = check_scripts("keras_fit plateau", "torch_loop plateau")
    assert_passes(result)
    assert "which metric the plateau rule follows" not in result["summary"]
    for port, rule in (("torch_loop", "the plateau rule"), ("lit_trainer", "early stopping")):
        result = check_scripts("keras_fit plateau", f"{port} plateau on_accuracy")
        said = f"{rule} follows the loss in tf and another metric in torch"
        assert_fails(result, "monitored_metric", said)


def test_the_users_files_stay_and_the_report_shows_samples(check_scripts, tmp_path):
    kept = tmp_path / "best.pt"
    kept.write_text("last week's")
    source = script("torch", "torch_loop bgr").removeprefix("script.torch=").split()
    (tmp_path / "train.py").write_text(
        f"import os, runpy, sys\nos.chdir({str(tmp_path)!r})\n"
        f"sys.path.insert(0, os.path.dirname({source[0]!r}))\n"
        f"runpy.run_path({source[0]!r}, run_name='__main__')\n"
    )
    result = check_scripts(
        "keras_fit", None, f"script.torch={tmp_path}/train.py {' '.join(source[1:])}"
    )
    assert_fails(result, "channel_order")
    assert kept.read_text() == "last week's"
    assert list((result["folder"] / "torch" / "written").rglob("best.pt"))
    assert (result["folder"] / "report.html").read_text().count("<img") == 24


def test_one_script_alone_never_passes(check_scripts):
    assert_inconclusive(check_scripts(None, "torch_loop"), "Parity was not judged")
    result = check_scripts(None, "torch_loop by_hand no_shuffle no_zero_grad")
    assert_fails(result, "shuffling stale_gradients")


def test_several_models_or_phases_get_no_verdict(check_scripts):
    assert_inconclusive(check_scripts(None, "broken two_models"), "more than one call")
    assert_inconclusive(check_scripts("keras_fit twice", None), "a second compile()")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("raises", r'(?s)broken\.py", line \d+, in train_classifier.*no such dataset'),
        ("exits", "exited with 3"),
        ("never_trains", "trains no model"),
        ("never_steps", "takes no optimizer step"),
        ("launches", "starts further workers itself"),
    ],
)
def test_a_script_that_does_not_train_is_bad_input(check_scripts, word, said):
    with pytest.raises(InputError, match=said):
        check_scripts(None, f"broken {word}")


def test_a_script_is_stopped_where_it_would_start_a_program(check_scripts):
    result = check_scripts(None, "broken uploads")
    assert "from where it starts another program (broken.py:" in result["summary"]
    assert "raised" not in str(result["warnings"])


def test_a_script_that_hangs_ends_with_its_loaders_workers(check_scripts):
    earlier = set(psutil.Process().children(recursive=True))

    def loader_workers():
        with suppress(psutil.NoSuchProcess):
            new = set(psutil.Process().children(recursive=True)) - earlier
            found = [each for each in new if each.name() == "pt_data_worker"]
            return len(found) == 2 and found

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(wait_until, loader_workers)
        with pytest.raises(InputError, match=r"(?s)took no step for 20 s.*time\.sleep"):
            check_scripts(None, "broken hangs", "layout.timeout_seconds=20")
    until_gone(watching.result())


@pytest.mark.parametrize(
    ("command", "arguments", "said"),
    [
        ("check", ["script.tf=absent.py --epochs 3"], "there is no file"),
        ("check", ["script.tf=python train.py"], "what you type after python"),
        ("check", ["script.torch=a.py", "optimizer.lr=0.5"], "optimizer.lr does not apply"),
        ("compare", ["script.torch=a.py"], "keys of `twinrun check`"),
        ("run", ["script.tf=a.py"], "keys of `twinrun check`"),
    ],
)
def test_keys_that_cannot_apply_are_refused(forked, tmp_path, command, arguments, said):
    with pytest.raises(InputError, match=said):
        forked.command(command, *arguments, f"out={tmp_path}/out")
    assert not (tmp_path / "out").exists()
