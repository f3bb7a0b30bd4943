import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from twinrun.shared.config.keys import KEYS
from twinrun.shared.config.loading import built_in, load, to_yaml
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.errors import InputError

YAML = "base: mnist_cnn\noptimizer:\n  lr: 1e-3\ntrain:\n  batch_size: 64\n"


def loaded(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return load([f"experiment={folder}/mine.yaml"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.batchsize=3", "Did you mean train.batch_size?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("workers=2", "Did you mean layout.workers or"),
        ("framework=pytorch", "Did you mean torch?"),
        ("experiment=mnist", "Did you mean mnist_cnn?"),
        ("train.epochs=two", "train.epochs must be a whole number, not 'two'"),
        ("train.epochs=1.5", "whole number"),
        ("train.epochs=true", "whole number"),
        ("layout.workers=0", "at least 1"),
        ("optimizer.lr=nan", "must be a number"),
        ("optimizer.lr=-1", "at least 0"),
        ("optimizer=sgd", "such as optimizer.name"),
        ("optimizer.rho=0.9", "does not apply to adam"),
        ("overwrite=maybe", "true or false"),
        ("frameworks=[tf,tf]", "two or more different"),
        ("frameworks=[tf", "Write a list as"),
        ("seed=${nowhere}", "nowhere"),
        ("--seed", "Expected key=value"),
        ("out=", "out must be text"),
    ],
)
def test_a_bad_argument_is_named_with_its_fix(argument, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load([argument])


@given(st.sampled_from(sorted(KEYS)), st.text("ab01.,-e[]{}$:\\'\" #", max_size=8))
def test_any_value_loads_or_is_refused_in_words(key, text):
    with contextlib.suppress(InputError):
        assert load([f"{key}={text}"]).train.batch_size >= 1


@given(st.text("a1 ${}\\:#'\"é", min_size=1, max_size=12))
def test_text_stays_text_through_a_saved_config(tmp_path_factory, text):
    config = load([f"name={text}", f"data.label={text}"])
    assert config.name == text
    assert loaded(tmp_path_factory.mktemp("config"), to_yaml(config)) == config


@pytest.mark.parametrize("name", built_in("experiment"))
def test_a_saved_config_repeats_the_run_somewhere_else(tmp_path, name):
    arguments = [f"experiment={name}", "layout=pair", "frameworks=torch,tf", "model.args.l2=1e-4"]
    assert loaded(tmp_path, to_yaml(load([*arguments, "out=here", "overwrite=true"]))) == load(
        arguments
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YAML.replace("\n", "\r\n"), "utf-8-sig"),
        (YAML, "utf-16"),
        ("# My run\n\n" + YAML.replace("\n", "\n\n"), "utf-8"),
        (
            YAML.replace("optimizer", "Optimizer").replace("lr", "LR").replace("base", "BASE"),
            "utf-8",
        ),
        ("base: mnist_cnn\noptimizer.lr: '0.001'\ntrain.batch_size: 64.0\n", "utf-8"),
    ],
)
def test_yaml_as_people_save_it(tmp_path, text, encoding):
    config = loaded(tmp_path, text, encoding)
    assert (config.optimizer.lr, config.train.batch_size, config.train.epochs) == (0.001, 64, 24)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My run\n" + YAML, "line 2"),
        (YAML.replace("  lr", "\tlr"), "line 3"),
        (YAML + "train.batch_size: 8\n", "set twice"),
        (YAML + "train:\n  epochs: 1\n", "duplicate key"),
        (YAML.replace("1e-3", "0,001"), "must be a number"),
        ("base: mine.yaml\n", "its own base"),
        ("", "holds no"),
    ],
)
def test_yaml_that_is_ambiguous(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, text)


def test_a_built_in_experiment_is_the_same_by_its_path():
    by_path = load([f"experiment={ROOT}/configs/experiment/mnist_cnn.yaml"])
    assert by_path == load(["experiment=mnist_cnn"])


def test_yaml_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        loaded(tmp_path, "name: Größe\n", "cp1252")


def test_a_files_paths_are_relative_to_the_file(tmp_path):
    config = loaded(tmp_path, "data:\n  path: x.npz\nmodel:\n  tf: a.py:f\n  torch: pkg.b:g\n")
    assert config.data.path == f"{tmp_path}/x.npz"
    assert (config.model.tf, config.model.torch) == (f"{tmp_path}/a.py:f", "pkg.b:g")


@pytest.mark.parametrize(
    ("arguments", "floor"),
    [
        (["model.torch=new.py:f", "optimizer.lr=0", "train.max_steps=1"], 0.93),
        (["experiment=mnist_cnn", "data.path=mnist"], 0.99),
        (["data.path=mine.npz"], None),
        (["model.tf=old.py:f"], None),
        (["model.tf=old.py:f", "parity.floor=0.5"], 0.5),
    ],
)
def test_a_floor_belongs_to_its_model_and_data(arguments, floor):
    assert load(arguments).parity.floor == floor


def test_the_launcher_sets_the_worker_count():
    assert load([], launched_workers=3).layout.workers == 3
    with pytest.raises(InputError, match=r"layout.workers=2, but the launcher started 3"):
        load(["layout.workers=2"], launched_workers=3)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "2"},
        {"PMI_SIZE": "2"},
        {"SLURM_STEP_NUM_TASKS": "4"},
        {"HOROVOD_SIZE": "4"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
    ],
)
def test_a_launch_that_would_train_separate_copies_is_refused(variables):
    with pytest.raises(InputError):
        RankInfo.from_environment(variables)


def test_every_key_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []
