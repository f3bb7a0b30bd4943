"""From `key=value` arguments and YAML files to a `Config`, and back to YAML."""

import codecs
import io
import os
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from twinrun.shared.config import hosts, interpolation
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.keys import Flat, as_flat, build, flatten, is_text, nest, suggestion
from twinrun.shared.config.schema import Config, is_built_in
from twinrun.shared.errors import InputError
from twinrun.shared.files import expanded
from twinrun.shared.model.factories import anchored, is_saved_model

HEADER = "# Written by twinrun. To repeat the run, pass experiment=THIS_FILE.\n"

_PATHS = ("out", "resume", "data.path", "parity.baseline", "layout.ssh_config")
_OF_ONE_COMMAND = ("out", "overwrite", "resume", *hosts.TASK_KEYS)
_INTERPRETERS = ("python.tf", "python.torch")
FACTORIES = tuple(f"{a}.{b}" for a in ("model", "optimizer", "loss") for b in ("tf", "torch"))
_EXPLICIT = "model.explicit_keys"


def load(arguments: Sequence[str], launched_workers: int | None = None) -> Config:
    """The config that a list of `key=value` arguments gives."""
    return load_settings(CommandLine.parse(arguments).settings, launched_workers)


def load_settings(settings: Mapping[str, str], launched_workers: int | None = None) -> Config:
    """The experiment, then the layout, then the other settings, each overriding the last."""
    given = dict(settings)
    resuming = given.get("resume", "null") != "null"
    experiment = _resumed(given) if resuming else given.pop("experiment", "quickstart")
    layout = _read(_find("layout", given.pop("layout"))) if "layout" in given else {}
    overrides: Flat = {}
    for key, text in given.items():
        overrides |= _anchor(flatten({key: _parse(key, text)}), Path.cwd())
    saved = _read(_find("experiment", experiment))
    if resuming and (launched_workers or (layout | overrides).get("layout.hosts")):
        saved.pop("layout.workers", None)
    values = _overlay(saved, layout | _with_explicit_keys(overrides))
    if is_saved_model(str(values.get("model.tf"))):
        values.setdefault("model.init", "keras")
    resolved = interpolation.resolve(nest(values))
    return hosts.with_workers(build(resolved), "layout.workers" in values, launched_workers)


def to_yaml(config: Config) -> str:
    """Where a run went is left out, so that repeating it cannot overwrite it."""
    values = {
        key: _literal(value) if isinstance(value, str) else value
        for key, value in as_flat(config).items()
        if key not in _OF_ONE_COMMAND
    }
    return HEADER + OmegaConf.to_yaml(nest(values))


def built_in(group: str) -> dict[str, Path]:
    folder = Path(str(resources.files("twinrun") / "configs" / group))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def title(config: Config) -> str:
    """The experiment's name, unless that is a built-in one's and the models are the user's."""
    users = [each for each in (config.model.tf, config.model.torch) if each]
    users = [Path(each).name for each in users if not is_built_in(each)]
    return " and ".join(users) if users and config.name in built_in("experiment") else config.name


def _resumed(given: dict[str, str]) -> str:
    if "experiment" in given:
        raise InputError("A resumed run keeps its own experiment. Leave out experiment=.")
    file = expanded(given["resume"]) / "config.yaml"
    if not file.is_file():
        raise InputError(f"resume={given['resume']} has no config.yaml. Name a run folder.")
    return str(file)


def _parse(key: str, text: str) -> Any:
    if is_text(key.lower()):
        return None if text == "null" else _literal(text)
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        raise InputError(f"Cannot read {key}={text}. Write a list as [a,b].") from None


def _literal(text: str) -> str:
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
        values = _anchor(flatten(tree), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    inherited = {}
    if base is not None:
        inherited = _read(_find("experiment", str(base), path.parent), (*extended_by, path))
    named = {} if path.parent.parts[-1:] == ("layout",) else {"name": _literal(path.stem)}
    if path not in built_in("experiment").values():
        values = _with_explicit_keys(values)
    return _overlay(inherited, named | values)


def _with_explicit_keys(values: Flat) -> Flat:
    """A run's own config.yaml has every key, and so names the explicit ones itself."""
    keys = (key for key in values if key.startswith(("optimizer.", "loss.")))
    return {_EXPLICIT: [k for k in keys if k not in FACTORIES and values[k] is not None]} | values


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        tree = OmegaConf.to_container(OmegaConf.load(io.StringIO(text, newline=None)))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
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
    """An accuracy floor does not carry over to another reference model, or from the sample.
    Nor is the default experiment's PyTorch model a port of another Keras model."""
    other_model = changes.get("model.tf", base.get("model.tf")) != base.get("model.tf")
    other_data = changes.get("data.name", base.get("data.name")) != base.get("data.name") or (
        changes.get("data.path") and base.get("data.name") == "mnist_sample"
    )
    if other_model or other_data:
        base = {key: base[key] for key in base if key not in ("parity.floor", "parity.target")}
    if other_model and base.get("name") == "quickstart" and is_built_in(base.get("model.torch")):
        base = base | {"model.torch": None}
    explicit = base.get(_EXPLICIT, []), changes.get(_EXPLICIT, [])
    if not all(isinstance(keys, list) for keys in explicit):
        raise InputError(f"{_EXPLICIT} must be a list in brackets.")
    return base | changes | {_EXPLICIT: sorted({str(key) for keys in explicit for key in keys})}


def _anchor(values: Flat, folder: Path) -> Flat:
    """Makes paths absolute: a file's are relative to that file."""
    base = Path(_literal(str(folder)))
    anchored_values = dict(values)
    for key, value in values.items():
        if not isinstance(value, str) or not value or value.startswith("${"):
            continue
        hostfile = key == "layout.hosts" and os.path.isfile(folder / expanded(value))  # noqa: PTH113
        if key in _PATHS or (key in _INTERPRETERS and os.sep in value) or hostfile:
            anchored_values[key] = os.path.normpath(base / expanded(value))
        elif key in FACTORIES:
            anchored_values[key] = anchored(value, base)
    return anchored_values
