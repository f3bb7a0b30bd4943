"""An output folder that goes while a command runs, and run folders with damaged files."""

import json
import re
import shutil

import pytest

from runners import output
from tests.support import ROOT, TINY
from twinrun.shared.config.loading import load
from twinrun.shared.errors import ExitStatus, InputError, TwinrunError

BRIEF = *TINY, "train.max_steps=2", "train.batch_size=16"
BENCH = "bench.check=false", "bench.repeats=1", "bench.seconds=0.1", "bench.warmup_seconds=0"


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "framework=torch"),
        ("compare", "frameworks=[torch,torch_ddp]"),
        ("check", "frameworks=[torch,torch_ddp]"),
        ("bench", "frameworks=[torch,torch_ddp]", *BENCH),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_whose_out_is_deleted_fails(warm, tmp_path, monkeypatch, arguments):
    out, run = tmp_path / "out", warm.run

    def run_and_delete(job, reply_type, **keywords):
        monkeypatch.setattr(warm, "run", run)
        value = run(job, reply_type, **keywords)
        shutil.rmtree(out)
        return value

    monkeypatch.setattr(warm, "run", run_and_delete)
    with pytest.raises(TwinrunError, match=f"^{re.escape(str(out))} was deleted") as caught:
        warm.command(*arguments, *BRIEF, f"out={out}")
    assert caught.value.status == ExitStatus.RUN_FAILED
    assert not list(out.rglob("result.json"))
    with output.claim(out, load([f"out={out}", "overwrite=true"])):  # The fix that it names.
        pass


def test_an_emptied_folder_is_the_cause_of_whatever_fails_next(tmp_path):
    with pytest.raises(TwinrunError, match="emptied"), output.claim(tmp_path, load([])):
        (tmp_path / "config.yaml").unlink()
        raise InputError("A symptom.")


def test_a_folder_that_another_run_has_made_since_is_left_alone(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(TwinrunError, match="moved"), output.claim(out, load([])):
        shutil.copytree(out.rename(tmp_path / "moved"), out)
        (out / "result.json").write_text("reference")
    assert (out / "result.json").read_text() == "reference"


def without(key):
    return lambda text: json.dumps({k: v for k, v in json.loads(text).items() if k != key})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "copy") / "run"


@pytest.fixture
def refusal(warm, folder, tmp_path):
    """What a command says of the folder. It must leave that as it was."""
    whole = shutil.copytree(folder, folder.with_name("whole"))
    arguments = {
        "resume": ("run", f"resume={folder}", "framework=torch", "train.max_steps=5"),
        "compare": ("compare", whole, folder, f"out={tmp_path / 'out'}"),
        "export": ("export", folder),
    }

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def refusal(command):
        before = contents()
        with pytest.raises(InputError) as caught:
            warm.command(*arguments[command])
        assert contents() == before
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("command", ["resume", "compare", "export"])
@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.json", lambda _: "", "it is empty"),
        ("model.json", lambda text: text[:200], "line"),
        ("model.json", without("layers"), "layers: Field required"),
        ("model.json", lambda text: text.replace('"shapes": {', '"shapes": 1, "x": {'), "int"),
        ("result.json", lambda _: "", "it is empty"),
        ("result.json", lambda _: "[]", "valid dictionary, not list"),
        ("result.json", without("hardware"), "hardware: Field required"),
        ("result.json", lambda text: text.replace('"steps": 4', '"steps": "4"'), "steps: Input"),
        ("metrics.jsonl", lambda text: "1\n" + text, "should be an object, not int"),
        ("metrics.jsonl", lambda text: text.replace('"loss"', '"los"', 1), "loss: Field required"),
        ("config.yaml", lambda text: text[: text.index("\noptimizer:")], "it is cut short"),
    ],
)
def test_a_damaged_file_is_named_with_cause_and_fix(folder, refusal, command, file, damage, cause):
    (folder / file).write_text(damage((folder / file).read_text()))
    said = refusal(command)
    assert said.startswith(f"{folder / file} is damaged: ")
    assert cause in said
    assert said.endswith("Put it back, or run it again.")


@pytest.mark.parametrize(
    ("command", "file"),
    [("resume", "model.json"), ("compare", "config.yaml"), ("export", "weights.safetensors")],
)
def test_a_missing_file_is_named(folder, refusal, command, file):
    (folder / file).unlink()
    assert refusal(command).startswith(f"{folder / file} is missing. ")


def test_damaged_weights_come_back_as_the_error_says(warm, folder, refusal):
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert re.search(f"is damaged: .*twinrun run resume={folder}$", refusal("export"))
    warm.command("run", f"resume={folder}")
    assert warm.command("export", folder) == ExitStatus.OK
