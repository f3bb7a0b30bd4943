"""A port's `train.py`, and the copy of the data that it trains on."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.data.arrays import members, named
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.port.code import identifier, literal
from twinrun.shared.port.graph import Graph
from twinrun.shared.port.model_file import Port

DATA = "data.npz"
MAX_DATA_BYTES = 2**30
_CASTS = {"float": "float", "int": "long", "bool": "bool"}
_LETTERS = {"inputs": "x", "targets": "y", "weights": "w"}


@dataclass(frozen=True)
class _Array:
    name: str
    loading: str


def _names(part: str, nested: Any) -> list[str]:
    """What a split's inputs, targets or weights are called in the file and in the script."""
    letter = _LETTERS[part]
    count = len(members(nested))
    return [letter] if count == 1 else [f"{letter}{index}" for index in range(count)]


def _nested(nested: Any, texts: list[str]) -> str:
    """An expression that is nested as the data is."""
    if isinstance(nested, dict):
        return (
            "{"
            + ", ".join(f"{key!a}: {text}" for key, text in zip(nested, texts, strict=True))
            + "}"
        )
    return f"[{', '.join(texts)}]" if isinstance(nested, list) else [*texts, "None"][0]


def save_data(file: Path, data: Dataset) -> bool:
    """Says whether it did, since large data is not copied."""
    arrays: dict[str, Any] = {}
    for split, title in ((data.train, "train"), (data.eval, "test")):
        for part, nested in vars(data.train).items():
            # The evaluation of weighted data has no weights of its own.
            given = members(getattr(split, part)) or [
                np.ones((len(split), *x.shape[1:]), "f") for x in members(nested)
            ]
            arrays |= {
                f"{name}_{title}": each
                for name, each in zip(_names(part, nested), given, strict=True)
            }
    if sum(each.nbytes for each in arrays.values()) > MAX_DATA_BYTES:
        return False
    np.savez(file, **arrays)
    return True


def _render(template: str, **fields: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(f"{template}.jinja").render(data_file=DATA, **fields)


def data_loader(data: Dataset, origin: str) -> str:
    """The source of a `data.load` function for the saved copy."""

    def part(name: str, split: str) -> str:
        nested = getattr(data.train, name)
        return _nested(nested, [f'arrays["{each}_{split}"]' for each in _names(name, nested)])

    parts = {"x": "inputs", "y": "targets", "sample_weight": "weights"}
    arguments = {
        key: part(name, "train")
        for key, name in parts.items()
        if getattr(data.train, name) is not None
    }
    arguments["validation_data"] = f"({part('inputs', 'test')}, {part('targets', 'test')})"
    return _render("data.py", origin=origin, arguments=arguments)


def train_script(config: Config, data: Dataset, graph: Graph, port: Port, *, made_up: bool) -> str:
    train = data.train
    names = {part: _names(part, nested) for part, nested in vars(train).items()}
    inputs = ", ".join(names["inputs"])
    if isinstance(train.inputs, dict):
        by_keyword = all(identifier(key) == key for key in train.inputs)
        pairs = zip(train.inputs, names["inputs"], strict=True)
        inputs = (
            ", ".join(f"{k}={v}" for k, v in pairs)
            if by_keyword
            else _nested(train.inputs, names["inputs"])
        )
    loss_arguments = [
        "output",
        *(_nested(getattr(train, p), names[p]) for p in ("targets", "weights") if names[p]),
    ]
    every = [name for listed in names.values() for name in listed]
    return _render(
        "train.py",
        arrays=list(_arrays(data, graph, port, names)),
        names=", ".join(every),
        targets=", ".join(every) + "," * (len(every) == 1),
        inputs=inputs,
        loss_arguments=", ".join(loss_arguments),
        penalty=" + model.penalty()" * port.has_penalty,
        correct=_correct(data, graph),
        factory=str(config.model.torch).rpartition(":")[2],
        has_schedule=bool(graph.schedule),
        has_sparse=port.has_sparse_gradients,
        averages=graph.optimizer.settings.get("use_ema"),
        made_up=made_up,
        epochs=config.train.epochs,
        batch_size=config.train.batch_size,
        seed=config.seed,
    )


def _arrays(
    data: Dataset, graph: Graph, port: Port, names: dict[str, list[str]]
) -> Iterator[_Array]:
    def read(name: str, kind: str) -> str:
        return f'torch.from_numpy(arrays[f"{name}_{{split}}"]).{_CASTS[kind]}()'

    moved = ".permute(0, 3, 1, 2)"
    trace = graph.training
    inputs = zip(names["inputs"], members(trace.inputs["inputs"]), port.image_inputs, strict=True)
    for name, value, is_image in inputs:
        text = read(name, "float" if data.is_scaled else trace.values[value].kind)
        if data.is_scaled and np.any(data.offset):
            text = f"({text} - {_numbers(data.offset)})"
        if data.is_scaled and np.any(np.not_equal(data.scale, 1)):
            text = f"{text}.div({_numbers(data.scale)})"
        yield _Array(
            name, text + moved * (is_image or (graph.channels_first and data.kind == "image"))
        )
    images = [*port.image_targets, *[False] * len(names["targets"])]
    for name, kind, is_image in zip(names["targets"], data.target_kinds, images, strict=False):
        text = read(name, "int" if kind == "labels" else "float")
        if graph.one_hot_classes:
            text = f"F.one_hot({text}, {graph.one_hot_classes}).float()"
        yield _Array(name, text + moved * is_image)
    yield from (_Array(name, read(name, "float")) for name in names["weights"])


def _numbers(values: Any) -> str:
    return f"torch.tensor({literal(values)})" if isinstance(values, list) else literal(values)


def _correct(data: Dataset, graph: Graph) -> str:
    """Which samples of a batch are classified rightly. Empty if there is no accuracy."""
    trace = graph.training
    if (
        not data.classes
        or list(named(trace.outputs)) != [""]
        or list(named(data.train.targets)) != [""]
    ):
        return ""
    shape = trace.values[trace.outputs].shape
    if len(shape) != 2:
        return ""
    one_hot = graph.one_hot_classes or data.train.targets[0].size > 1
    labels = "y.argmax(1)" if one_hot else "y" if data.train.targets.ndim == 1 else "y.flatten()"
    if shape[1] == 1:
        return f"(output.flatten() > {0.5 if trace.with_logits else 0}) == {labels}"
    return f"output.argmax(1) == {labels}"
