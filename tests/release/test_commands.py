"""The release's commands keep their exit statuses, and write the files and fields that it did."""

import csv
import json
import subprocess
import sys
from collections import defaultdict

import pytest
import yaml
from safetensors import safe_open

from tests.fixtures.ffcb931.cases import FOLDERS, RUNS
from tests.release.recorded import recorded
from tests.support import twinrun

REPRODUCIBLE = {
    *("format_version", "command", "experiment", "framework", "frameworks", "seed", "seeds"),
    *("precision", "workers", "threads", "batch_size", "transport", "parameters", "data_sha256"),
    *("step", "steps", "epoch", "lr", "loss", "accuracy", "samples", "repeats"),
    *("verdict", "parity", "test", "margin", "stage", "layer", "tensor", "kind", "name"),
}
"""The fields whose values depend neither on the machine nor on wording."""


def leaves(value, path=()):
    """Yields each field's path and value. All the items of a list have one path."""
    if isinstance(value, dict):
        yield path, {}
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list):
        yield path, []
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def read(file):
    """The content of a file in a run folder. Of a tensor file, the names, types and shapes."""
    if file.suffix == ".safetensors":
        with safe_open(file, "numpy") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        # What only one framework could use may since have got a neutral name, and its shape.
        state = [f"state {t.dtype} {t.size}" for name, t in tensors.items() if "optimizer/" in name]
        named = [f"{n} {t.dtype} {t.shape}" for n, t in tensors.items() if "tf/optimizer/" not in n]
        return dict.fromkeys(named + state)
    text = file.read_text()
    if file.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return yaml.safe_load(text) if file.suffix == ".yaml" else json.loads(text)


def lost_fields(old_file, new_file):
    """Lists the old file's fields that the new one lacks, or has with another type or value."""
    new = defaultdict(list)
    for path, value in leaves(read(new_file)):
        new[path].append(value)
    lost = []
    for path, value in leaves(read(old_file)):
        if new_file.suffix == ".yaml" or (path and path[-1] in REPRODUCIBLE):
            expected = pytest.approx(value, rel=1e-9) if isinstance(value, float) else value
            is_kept = expected in new[path]
        else:
            is_kept = type(value) in map(type, new[path])
        if not is_kept:
            lost.append(f"{new_file}: {'.'.join(path)} was {value!r}, and is {new[path][:3]}")
    return lost


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folders_config_repeats_it_with_the_same_status_and_fields(forked, released, name):
    command, expected = FOLDERS[name][0], recorded("folders")[name]
    assert (
        forked.command(command, f"experiment={name}/config.yaml", "out=new") == expected["status"]
    )
    lost = []
    for file in expected["files"]:
        assert (released / "new" / file).is_file()
        if file != "report.html":
            lost += lost_fields(released / name / file, released / "new" / file)
    assert not lost, "\n".join(lost)


@pytest.mark.parametrize("command", recorded("api")["commands"])
def test_a_command_is_there_in_both_spellings(command):
    for words in (["runners", command], [f"runners.{command}"]):
        usage = subprocess.check_output([sys.executable, "-P", "-m", *words, "--help"], text=True)
        assert usage.startswith(f"usage: twinrun {command}")


@pytest.mark.parametrize(("key", "status"), [("train.epoks=1", 2), ("optimizer.lr=1e300", 3)])
def test_the_statuses_of_bad_input_and_a_failed_run(released, key, status):
    twinrun(*RUNS["run-torch"], key, "out=new", status=status)


def test_the_status_of_an_inconclusive_comparison(forked, released):
    (released / "compare-two-seeds" / "result.json").unlink()
    keys = "parity.margin=0.01", "out=compare-two-seeds"
    assert forked.command(*FOLDERS["compare-two-seeds"], *keys) == 4
