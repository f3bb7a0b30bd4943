"""`twinrun port` as a command: what it writes, what it proves, and what it refuses."""

import ast
import math
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from runners.port import folder as writing
from tests.support import ROOT, result_in
from twinrun.shared.errors import InputError

PORTS = ROOT / "tests" / "ports"


def in_port(folder, code):
    """Runs code in a port's folder."""
    command = [sys.executable, "-c", f"import torch, model; {code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "factory",
    [
        *("layers:dropout", "layers:dropout_inside", "layers:pooling3d", "layers:gathered"),
        *("models:awkward_names", "graphs:graph_0", "graphs:graph_1", "graphs:graph_4"),
    ],
)
def test_a_port_passes_its_check(port, factory):
    assert port(factory)["verdict"] == "pass"


@pytest.mark.parametrize("name", ["MobileNet", "MobileNetV3Small"])
def test_an_application_passes_its_check(port, name):
    result = port(f"model.tf={ROOT / 'benchmarks' / 'applications.py'}:{name}")
    assert result["verdict"] == "pass"
    assert result["lines"] < 250


def test_repeated_blocks_become_one_class_and_a_loop(port, warm, tmp_path):
    result = port("models:resnet")
    assert result["verdict"] == "pass"
    assert "class ResidualBlock(nn.Module):" in result["source"]
    assert "self.stage1 = nn.Sequential(*(ResidualBlock() for _ in range(3)))" in result["source"]
    assert "return F.relu(x + self.bn_b(self.conv_b(out)))" in result["source"]
    assert "permute" not in result["source"]
    compat = ast.parse((result["folder"] / "keras_compat.py").read_text())
    assert [x.name for x in compat.body if isinstance(x, ast.ClassDef)] == ["BatchNorm", "Softmax"]
    again = port("models:resnet")
    for name in ("model.py", "keras_compat.py", "train.py"):
        assert (again["folder"] / name).read_text() == (result["folder"] / name).read_text()


@pytest.mark.parametrize("factory", ["models:fine_tuning", "models:vae"])
def test_the_written_experiment_passes_a_check_of_its_own(port, warm, tmp_path, factory):
    """That check starts from `build`, and so also judges initializers and frozen weights."""
    experiment = port(factory)["folder"] / "experiment.yaml"
    warm.command("check", f"experiment={experiment}", f"out={tmp_path / 'check'}")
    assert result_in(tmp_path / "check")["verdict"] == "pass"


@pytest.mark.parametrize(
    ("right", "wrong", "verdict", "words"),
    [
        ("F.mse_loss", "F.l1_loss", "fail", "the loss is"),
        ("torch.load(WEIGHTS)", "model.state_dict()", "fail", "the weights differ"),
        ("nn.init.zeros_", "nn.init.ones_", "pass", "The initializers differ"),
    ],
)
def test_a_mistake_of_the_emitters_is_found(port, monkeypatch, right, wrong, verdict, words):
    formatted = writing.formatted
    monkeypatch.setattr(writing, "formatted", lambda text: formatted(text.replace(right, wrong)))
    result = port("layers:dense")
    assert result["verdict"] == verdict
    assert words in result["summary"] + " ".join(result["warnings"])


def test_what_cannot_be_ported_is_named_and_the_rest_is_written(port):
    result = port("models:with_holes")
    lines = (PORTS / "written" / "models.py").read_text().splitlines()

    def place(comment):
        return f"(models.py:{next(n for n, x in enumerate(lines, 1) if x.endswith(comment))})"

    control_flow, operation, *_, setting = result["not_ported"]
    assert control_flow.endswith(f"values in gate, a Gate {place('# control flow')}")
    assert operation == f"the operation RFFT in spectrum, a Lambda {place('# unknown operation')}"
    assert setting.startswith("the setting lora_rank=1 in adapted, a Dense")
    assert "F.mse_loss" in result["source"]
    done = in_port(result["folder"], "m = model.pretrained(); print(m.last); m(torch.ones(2, 5))")
    assert "Linear" in done.stdout
    assert f"NotImplementedError: Not ported: {control_flow}" in done.stderr


def test_nothing_is_dropped_that_a_check_could_miss(port):
    holes = "\n".join(port("models:with_quiet_holes")["not_ported"])
    for words in ("an assignment to the weight kernel", "a cast to fewer", "fixed_seed=1"):
        assert words in holes
    assert "a constraint or regularizer on bidirectional" in holes
    assert "the operation While" in holes  # The directions' activity regularizers.


def test_the_loss_gets_the_logits_behind_any_last_sigmoid(port):
    code = "print(model.loss()(model.pretrained()(torch.zeros(1, 4)), torch.zeros(1, 2)).item())"
    loss = float(in_port(port("models:saturated")["folder"], code).stdout)
    assert loss == pytest.approx((30 + math.log(2)) / 2)


def test_a_subclassed_model_takes_sequences_of_any_length(port, data):
    result = port("models:Pooled", data["series"])
    assert result["verdict"] == "pass"
    assert "x.shape[1]" in result["source"]
    assert "max_steps" not in (result["folder"] / "experiment.yaml").read_text()


def test_an_interrupted_port_leaves_the_earlier_one(warm, port, monkeypatch):
    folder = port("models:with_holes")["folder"]
    (folder / "model.py").write_text("edited")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    monkeypatch.setattr(writing, "write_port", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        warm.command("port", "experiment=linear_fit", f"out={folder}", "overwrite=true")
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


def test_a_users_own_folder_is_never_overwritten(warm, tmp_path):
    for name in ("net.py", "train.py"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=r"train\.py is in the way"):
        warm.command("port", f"model.tf={tmp_path}/net.py:f", f"out={tmp_path}", "overwrite=true")
    assert (tmp_path / "train.py").read_text() == "mine"


def test_a_script_is_ported_with_its_data_and_its_callbacks_schedule(port, tmp_path):
    script = tmp_path / "fit it.py"
    script.write_text((PORTS / "written" / "script.py").read_text())
    result = port(f"script.tf='{script}' 0.5")
    assert result["verdict"] == "pass"
    assert "fit it.py's EarlyStopping was not ported to train.py." in result["warnings"]
    assert "boundaries=[11], values=[0.5, 0.05]" in result["source"]
    assert runpy.run_path(result["folder"] / "data.py")["load"]()["x"].shape == (90, 4)
    assert "default=7" in (result["folder"] / "train.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name the model"),
        (["model.tf=old.py:build", "model.torch=new.py:build"], "Leave out model.torch"),
        (["script.tf=old.py", "data.path=x.npz"], "Leave out data.path"),
        (["model.tf=old.py:build"], "holds model.py"),
        (["model.tf=out/model.py:build", "overwrite=true"], "which it is made from"),
        (["model.tf=old.py:build", "overwrite=true"], "has no function build"),
    ],
)
def test_bad_input_leaves_the_folder_as_it_was(warm, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("old.py").touch()
    kept = {}
    if "model.tf" in str(arguments) and "model.torch" not in str(arguments):
        kept = {"model.py": "mine"}
    Path("out").mkdir()
    for name, text in kept.items():
        Path("out", name).write_text(text)
    with pytest.raises(InputError, match=words):
        warm.command("port", *arguments, "out=out")
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == kept
