"""Resuming, handing a run over, and exporting it."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support import (
    EXACT,
    PORTS,
    ROOT,
    SMALL,
    TINY,
    assert_same_losses,
    assert_same_weights,
    factory,
    losses_in,
    models,
    result_in,
    twinrun,
)
from twinrun.shared.errors import InputError
from twinrun.shared.train import checkpoints
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.run_folder import Run

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"
OWN_OPTIMIZER_AT_A_GIVEN_RATE = "model.recipe=own", "optimizer.lr=0.01"


@pytest.fixture
def begun(run):
    return run("begun", "framework=torch", *TINY, "train.max_steps=6", "train.checkpoint_every=2")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_times(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line | {"seconds": 0} for line in lines]


@pytest.mark.parametrize(
    "keys",
    [
        ("framework=tf", *models(), "dropout=native"),
        ("framework=tf", *models("noisy"), factory("optimizer.tf", "originals", "nadam")),
        ("framework=tf", *models(), factory("optimizer.tf", "originals", "averaging")),
        ("framework=torch", *models(), "dropout=native", "optimizer.name=rmsprop"),
        ("framework=torch", *models(), "semantics=native"),
        ("framework=torch", *models(), factory("optimizer.torch", "faithful", "with_a_schedule")),
        ("framework=torch", *models(candidate="detached", file="faulty")),
        (
            "framework=torch",
            *models(candidate="TwoGroups", file="lit"),
            *OWN_OPTIMIZER_AT_A_GIVEN_RATE,
        ),
        ("framework=lightning", *models(), "precision=bfloat16", "train.backward_passes=2"),
    ],
    ids=lambda keys: " ".join(key.rpartition("/")[2] for key in keys),
)
def test_a_resumed_run_is_bit_for_bit_the_whole_run(run, keys):
    keys = *keys, "data.holdout=5960", "train.batch_size=8", "eval.max_samples=20", "train.epochs=9"
    whole = run("whole", *keys, "train.max_steps=12")
    parts = run("parts", *keys, "train.max_steps=7")
    run("parts", f"resume={parts}", "train.max_steps=12")
    assert result_in(parts)["resumed_from_step"] == 7
    assert without_times(parts) == without_times(whole)
    assert_same_weights(parts, whole)


def test_the_sparse_momentum_of_pytorchs_own_sgd_is_resumed(run, datasets):
    keys = "framework=torch", *models("lstm", "Lstm"), datasets["tokens"], "precision=float64"
    keys += "semantics=native", "optimizer.name=sgd", "optimizer.momentum=0.9", "optimizer.lr=0.1"
    whole = run("whole", *keys, "train.max_steps=6")
    parts = run("parts", *keys, "train.max_steps=3")
    run("parts", f"resume={parts}", "train.max_steps=6")
    assert result_in(parts)["resumed_from_step"] == 3
    assert_same_losses(parts, whole)


@pytest.mark.parametrize("framework", ["tf", "torch", "lightning", "tf_mirrored"])
def test_two_workers_go_on_from_the_checkpoint_before_a_damaged_one(
    trained, forked, tmp_path, capsys, framework
):
    whole = trained(framework, *SMALL, "train.checkpoint_every=2")
    cut = shutil.copytree(whole, tmp_path / "cut")
    newest = checkpoints.in_folder(cut)[-1]
    *rest, last = newest.read_bytes()
    newest.write_bytes(bytes([*rest, last ^ 1]))
    forked.command("run", f"resume={cut}")
    assert f"{newest} is damaged" in capsys.readouterr().out
    assert result_in(cut)["resumed_from_step"] == 2
    assert without_times(cut) == without_times(whole)
    assert_same_weights(cut, whole)


@pytest.mark.parametrize("framework", ["tf", "torch"])
@pytest.mark.parametrize(("part", "first_changed"), [("weights", 6), ("optimizer", 7)])
def test_the_checkpoint_is_what_a_run_goes_on_from(run, begun, framework, part, first_changed):
    keys = f"resume={begun}", f"framework={framework}", "train.max_steps=8"
    unaltered = losses_in(run("unaltered", *keys))
    saved = Checkpoint.open(checkpoints.in_folder(begun)[-1])
    halved = {name: value / 2 for name, value in getattr(saved.state, part).items()}
    Checkpoint(dataclasses.replace(saved.state, **{part: halved}), saved.progress).save(begun)
    changed = np.array(losses_in(run("altered", *keys))) != unaltered
    assert changed.tolist() == [index >= first_changed for index in range(8)]


@pytest.mark.parametrize(("first", "second"), [("tf", "torch"), ("torch", "tf")])
@pytest.mark.parametrize(("experiment", "steps"), [("mnist_cnn", 10), ("alexnet_small", 3)])
def test_a_hand_over_matches_keras_alone(run, trained, experiment, steps, first, second):
    keys = f"experiment={experiment}", *EXACT
    half = run("half", *keys, f"framework={first}", f"train.max_steps={steps}")
    before, to_the_end = contents(half), f"train.max_steps={2 * steps}"
    handed = run("handed", f"resume={half}", f"framework={second}", to_the_end)
    assert_same_losses(handed, trained("tf", *keys, to_the_end, workers=1))
    assert (result_in(handed)["resumed_from_step"], contents(half)) == (steps, before)


def test_another_worker_count_keeps_the_batch_and_the_schedule(run, trained):
    keys = *TINY, "precision=float64", "train.steps_per_epoch=8", "train.workers_divide=steps"
    half = trained("torch_ddp", *keys, "train.max_steps=3")
    alone = run("alone", f"resume={half}", "layout.workers=1", "train.max_steps=null")
    whole = trained("torch_ddp", *keys)
    assert_same_losses(alone, whole)
    assert [x.lr for x in Run.open(alone).steps] == [x.lr for x in Run.open(whole).steps]


def test_batchnorm_on_another_worker_count_is_said_not_to_be_exact(run, trained):
    alone = run("alone", f"resume={trained('torch', *SMALL)}", "layout.workers=1")
    assert "BatchNorm now normalizes batches of 16, not 8" in result_in(alone)["warnings"][0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["optimizer.lr=0.5"], "optimizer.lr=0.5 would change the experiment"),
        (["seed=1"], "seed=1 would change"),
        (["precision=float64"], "precision=float64 would change"),
        ([factory("model.torch", "faithful", "Net")], "model.torch=.* would change"),
        (["train.batch_size=7"], "train.batch_size.* a global batch of 7"),
        (["layout.workers=3"], "layout.workers give a global batch of 126"),
        (["train.max_steps=3"], "at step 6, beyond the 3"),
        (["framework=tf", factory("model.tf", "originals", "net")], "do not fit this model"),
        (["framework=tf", factory("optimizer.tf", "originals", "rmsprop")], "cannot be handed"),
    ],
)
def test_what_would_change_the_experiment_is_refused_and_loses_nothing(warm, begun, keys, message):
    before = contents(begun)
    with pytest.raises(InputError, match=message):
        warm.command("run", f"resume={begun}", *keys)
    assert {path: data for path, data in contents(begun).items() if path.suffix != ".log"} == {
        path: data for path, data in before.items() if path.suffix != ".log"
    }


def test_a_run_with_no_step_left_says_how_to_train_for_longer(warm, begun, capsys):
    warm.command("run", f"resume={begun}", "train.epochs=40")
    assert "took none. To train for longer, raise train.max_steps" in capsys.readouterr().out
    warm.command("run", f"resume={begun}", "train.max_steps=7")
    assert "took none" not in capsys.readouterr().out


def test_a_hand_over_needs_the_port_of_a_users_optimizer(run):
    own = factory("optimizer.torch", "faulty", "unscaled")
    half = run("half", "framework=torch", *TINY, own, "train.max_steps=2")
    with pytest.raises(InputError, match=r"Give its port as optimizer\.tf="):
        run("handed", f"resume={half}", "framework=tf")


def test_a_finished_run_without_checkpoints_is_left_whole(warm, begun):
    shutil.rmtree(begun / "checkpoints")
    before = contents(begun)
    with pytest.raises(InputError, match="has lost its checkpoints"):
        warm.command("run", f"resume={begun}", "train.max_steps=8")
    assert contents(begun) == before


def test_a_resume_stopped_in_start_up_leaves_the_result_its_config(warm, begun, monkeypatch):
    before = contents(begun)
    monkeypatch.setattr(warm, "run", lambda *_, **__: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        warm.command("run", f"resume={begun}", "framework=tf")
    assert contents(begun) == before


def test_an_export_has_the_state_that_has_no_neutral_name(warm, run, capsys):
    counting = factory("model.torch", "troubled", "counts_its_steps")
    folder = run("trained", "framework=torch", *TINY, counting, "train.max_steps=3")
    warm.command("export", folder)
    script = "import torch; print(torch.load('export/state_dict.pt')['steps'].item())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=folder) == b"3.0\n"
    shutil.rmtree(folder / "checkpoints")
    warm.command("export", folder, "overwrite=true")
    assert capsys.readouterr().out.count("no values for steps") == 1


def test_only_the_last_checkpoints_are_kept_and_time_makes_one_due(run):
    folder = run(
        "timed", "framework=torch", *TINY, "train.max_steps=9", "train.checkpoint_seconds=1e-9"
    )
    assert [path.stem[-1] for path in checkpoints.in_folder(folder)] == ["7", "8", "9"]


def test_whoever_can_read_a_runs_records_can_read_its_weights(begun):
    assert len({path.stat().st_mode for path in contents(begun)}) == 1


def test_a_newer_format_is_refused(warm, begun):
    (begun / "result.json").unlink()
    newest = checkpoints.in_folder(begun)[-1]
    newest.write_bytes(
        newest.read_bytes().replace(b'"format_version":"1"', b'"format_version":"2"')
    )
    with pytest.raises(InputError, match=r"format version 2.*Upgrade twinrun"):
        warm.command("run", f"resume={begun}")


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_a_folder_of_format_1_opens_and_resumes(run, framework):
    """The fixture is never made anew. Its `expected.json` has the losses of the whole run."""
    assert Run.open(FIXTURE / "run").result.steps == 4
    keys = f"resume={FIXTURE / 'run'}", f"framework={framework}", "train.max_steps=8"
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert losses_in(run("resumed", *keys)) == pytest.approx(expected, rel=1e-9)


def test_an_export_loads_in_the_plain_frameworks_and_predicts_alike(run):
    folder = run(
        "trained", "framework=torch", *models(), "train.max_steps=9", "eval.max_samples=50"
    )
    twinrun("export", folder)
    common = (
        f"import sys, numpy as np; sys.path.append({str(PORTS)!r})\n"
        f"data = np.load({str(ROOT / 'shared/data/sample/mnist_sample.npz')!r})\n"
        "x = (data['x_test'][:50].reshape(-1, 28, 28, 1) / 255).astype('float32')\n"
    )
    scripts = (
        "import keras, originals; net = originals.net(); net.load_weights('model.weights.h5')\n"
        "np.save('keras', [keras.saving.load_model('model.keras')(x), net(x)])",
        "import torch, faithful; net = faithful.Net().eval()\n"
        "net.load_state_dict(torch.load('state_dict.pt'))\n"
        "np.save('torch', net(torch.tensor(x).view(50, 1, 28, 28)).detach().numpy())\n"
        "np.save('labels', data['y_test'][:50])",
    )
    for script in scripts:
        subprocess.run([sys.executable, "-c", common + script], cwd=folder / "export", check=True)
    keras, torch, labels = (
        np.load(folder / f"export/{n}.npy") for n in ("keras", "torch", "labels")
    )
    np.testing.assert_allclose(keras, [torch, torch], atol=1e-5)
    losses = np.log(np.exp(torch).sum(1)) - torch[range(50), labels]
    assert losses.mean() == pytest.approx(result_in(folder)["eval"]["loss"], rel=1e-5)
    assert "overwrite=true" in twinrun("export", folder, status=2).stderr
