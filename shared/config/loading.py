"""From `key=value` arguments and YAML files to a `Config`, and back to YAML."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from twinrun.shared.config import hosts
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.interpolation import resolve
from twinrun.shared.config.keys import KEYS, Flat, as_flat, build, flatten, nest, suggestion
from twinrun.shared.config.schema import Config, is_built_in
from twinrun.shared.config.script import Script
from twinrun.shared.errors import InputError
from twinrun.shared.files import expanded
from twinrun.shared.model import keras_version
from twinrun.shared.model.factories import file_of, is_saved_model

HEADER = "# Written by twinrun. To repeat the run, pass experiment=THIS_FILE.\n"

_CONFIGS = Path(__file__).resolve().parents[2] / "configs"
_PATHS = ("out", "resume", "data.path", "model.weights", "parity.baseline", "layout.ssh_config")
_NOT_SAVED = ("out", "overwrite", "resume", *hosts.TASK_KEYS)
FACTORIES = tuple(f"{a}.{b}" for a in ("model", "optimizer", "loss") for b in ("tf", "torch"))
_EXPLICIT = "model.explicit_keys"


def load(arguments: Sequence[str], launched_workers: int | None = None) -> Config:
    """The config that a list of `key=value` arguments gives."""
    return load_settings(CommandLine.parse(arguments).settings, launched_workers)


def load_settings(settings: Mapping[str, str], launched_workers: int | None = None) -> Config:
    """The experiment, then the layout, then the other settings, each overriding the last."""
    given = dict(settings)
    resuming = given.get("resume", "null") != "null"
    if resuming and "experiment" in given:
        raise InputError("A resumed run keeps its own experiment. Leave out experiment=.")
    experiment = given.pop("experiment", "quickstart")
    if resuming:
        experiment = str(expanded(given["resume"]) / "config.yaml")
        if not Path(experiment).is_file():
            raise InputError(f"resume={given['resume']} has no config.yaml. Name a run folder.")
    layout = _read(_find("layout", given.pop("layout"))) if "layout" in given else {}
    overrides: Flat = {}
    for key, text in given.items():
        overrides |= _with_absolute_paths(flatten({key: _parse(key, text)}), Path.cwd())
    saved = _read(_find("experiment", experiment))
    if resuming and (launched_workers or (layout | overrides).get("layout.hosts")):
        saved.pop("layout.workers", None)
    values = _overlay(saved, layout | _with_explicit_keys(overrides))
    if is_saved_model(str(values.get("model.tf"))) or values.get("model.weights"):
        values.setdefault("model.init", "keras")
    if values.get("data.load") and not values.get("model.recipe"):
        values["model.recipe"] = "own"  # The config's loss is no guess for such data.
    resolved = resolve(nest(values))
    config = hosts.with_workers(build(resolved), "layout.workers" in values, launched_workers)
    if config.model.weights and config.model.init != "keras":
        raise InputError(
            f"model.init={config.model.init} would not start both sides from model.weights. "
            "Set model.init=keras."
        )
    # It is saved with the run, so that a resumed or exported one keeps its Keras.
    keras = config.model.keras or keras_version.choose(config)
    return replace(config, model=replace(config.model, keras=keras))


def to_yaml(config: Config) -> str:
    """The config as YAML, without its output folder, so that a repeat cannot overwrite it."""
    return HEADER + yaml_of(as_flat(config))


def yaml_of(flat: Flat) -> str:
    values = {key: value for key, value in flat.items() if key not in _NOT_SAVED}
    values |= {key: _escaped(value) for key, value in values.items() if isinstance(value, str)}
    return OmegaConf.to_yaml(nest(values))


def built_in(group: str) -> dict[str, Path]:
    """The YAML files that ship with twinrun, by name. `group` is `experiment` or `layout`."""
    return {path.stem: path for path in sorted((_CONFIGS / group).glob("*.yaml"))}


def title(config: Config) -> str:
    """The experiment's name. If a built-in one runs a user's models, their names instead."""
    models = config.model.tf, config.model.torch
    users = [Path(each).name for each in models if each and not is_built_in(each)]
    users += [Script.of(config, side).name for side in config.script.sides]
    return " and ".join(users) if users and config.name in built_in("experiment") else config.name


def _parse(key: str, text: str) -> Any:
    if KEYS.get(key.lower()) in (str, str | None):
        return None if text == "null" else _escaped(text)
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        raise InputError(f"Cannot read {key}={text}. Write a list as [a,b].") from None


def _escaped(text: str) -> str:
    """Keeps OmegaConf from taking a `${` in a user's text for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _find(group: str, name: str, beside: Path | None = None) -> Path:
    known = built_in(group)
    if name in known:
        return known[name]
    path = (beside or Path.cwd()) / expanded(name)
    if not path.is_file():
        raise InputError(
            f"{group}={name} is neither a YAML file nor one of {', '.join(known)}."
            + suggestion(name, known)
        )
    return path.resolve()


def _read(path: Path, extended_by: tuple[Path, ...] = ()) -> Flat:
    if path in extended_by:
        raise InputError(f"{path} is its own base. Remove one `base:` line.")
    tree = _read_yaml(path)
    base = next((tree.pop(key) for key in list(tree) if str(key).lower() == "base"), None)
    try:
        values = _with_absolute_paths(flatten(tree), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    inherited = {}
    if base is not None:
        inherited = _read(_find("experiment", str(base), path.parent), (*extended_by, path))
    named = {} if path.parent.parts[-1:] == ("layout",) else {"name": _escaped(path.stem)}
    if path not in built_in("experiment").values():
        values = _with_explicit_keys(values)
    return _overlay(inherited, named | values)


def _with_explicit_keys(values: Flat) -> Flat:
    """Records which optimizer and loss keys are set, unless `values` has that list already."""
    keys = (key for key in values if key.startswith(("optimizer.", "loss.")))
    return {_EXPLICIT: [k for k in keys if k not in FACTORIES and values[k] is not None]} | values


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            tree = OmegaConf.to_container(OmegaConf.load(file))
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(
            f"{path}, line {line}: {error.problem}. "
            "Write `key: value`, indent with spaces, and start comments with #."
        ) from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None
    if not isinstance(tree, dict) or not tree:
        raise InputError(f"{path} holds no `key: value` lines. See docs/configuration.md.")
    return tree


def _overlay(base: Flat, changes: Flat) -> Flat:
    """`base` updated with `changes`, less what no longer applies: an accuracy floor for another
    model or other data, and the Keras version and default PyTorch model of another Keras model."""
    other_model = changes.get("model.tf", base.get("model.tf")) != base.get("model.tf")
    other_data = changes.get("data.name", base.get("data.name")) != base.get("data.name")
    other_data |= bool(changes.get("data.path")) and base.get("data.name") == "mnist_sample"
    other_data |= bool(changes.get("data.load"))
    if other_model or other_data:
        base = {key: base[key] for key in base if key not in ("parity.floor", "parity.target")}
    if other_model and base.get("model.tf"):
        base = {key: base[key] for key in base if key != "model.keras"}
    if other_model and base.get("name") == "quickstart" and is_built_in(base.get("model.torch")):
        base = base | {"model.torch": None}
    explicit = base.get(_EXPLICIT, []), changes.get(_EXPLICIT, [])
    if not all(isinstance(keys, list) for keys in explicit):
        raise InputError(f"{_EXPLICIT} must be a list in brackets.")
    return base | changes | {_EXPLICIT: sorted({str(key) for keys in explicit for key in keys})}


def _with_absolute_paths(values: Flat, folder: Path) -> Flat:
    """Makes the paths among `values` absolute, taking them as relative to `folder`."""
    base = Path(_escaped(str(folder)))
    absolute = dict(values)
    for key, value in values.items():
        if not isinstance(value, str) or not value or value.startswith("${"):
            continue
        if key.startswith("script."):
            absolute[key] = str(Script.parse(key, value, base))
        is_hostfile = key == "layout.hosts" and os.path.isfile(folder / expanded(value))  # noqa: PTH113
        is_interpreter = key.startswith("python.") and os.sep in value
        is_source = key in (*FACTORIES, "data.load") and file_of(value)
        is_model_folder = key == "model.tf" and os.path.isdir(folder / expanded(value))  # noqa: PTH112
        if key in _PATHS or is_hostfile or is_interpreter or is_source or is_model_folder:
            absolute[key] = os.path.normpath(base / expanded(value))
    return absolute
