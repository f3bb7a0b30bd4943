"""Writes `model.py`, `keras_compat.py` and the state dict's values, from a graph."""

import ast
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from twinrun.shared.data.arrays import members
from twinrun.shared.port import blocks, library
from twinrun.shared.port.classes import make_classes
from twinrun.shared.port.code import Slot, Source, as_words, literal
from twinrun.shared.port.graph import STATE_DICT, Function, Graph
from twinrun.shared.port.initializers import for_each, is_loaded, setup_lines
from twinrun.shared.port.program import Attribute, Constructor, Module
from twinrun.shared.port.statements import function_lines, indented
from twinrun.shared.port.tensors import attributes_of, fewest_names, held_by
from twinrun.shared.port.training import Training
from twinrun.shared.port.translation import Translation
from twinrun.shared.port.writer import channels_first

_IMPORTS = """
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import keras_compat
"""


@dataclass(frozen=True, kw_only=True)
class Port:
    """A port's sources, before they are formatted, and what its other files need to know."""

    model: str
    keras_compat: str
    state: dict[str, np.ndarray]
    holes: list[str]
    """What could not be ported, and where."""
    image_inputs: list[bool]
    image_targets: list[bool]
    """Which of each have their channels first."""
    in_keras_order: list[str]
    """The modules that `check` must be told take their features in Keras's order."""
    has_sparse_gradients: bool
    dropout_switched_off: list[str]
    has_penalty: bool
    loads_weights: bool
    """Whether the Keras model starts from values that no initializer gives."""
    freezes_drawn_weights: bool


def write_port(
    graph: Graph, arrays: dict[str, np.ndarray], *, takes_arguments: bool = False
) -> Port:
    """`takes_arguments` lets `build` take those of the Keras factory, which are already applied."""
    translation = Translation(graph, arrays)
    model = translation.model()
    blocks.extract_blocks(model)
    for module in model.modules():
        blocks.group_stages(module)
    *inner, _ = make_classes(model)
    every = held_by(model, graph, arrays)
    training = Training(translation, every)
    penalty = list(training.penalty_lines(has_added_loss=bool(graph.training.added_losses)))
    evaluating = _kept_in_evaluation(model)
    methods = [_train_lines(evaluating), penalty, list(training.constraint_lines())]
    model.doc = _signature(translation)
    arguments = "**_keras_arguments" * takes_arguments
    image_targets, loss = _loss_lines(translation)
    optimizer = list(training.optimizer_lines())
    sections = [
        [f'"""{as_words(graph.layers[0].name) or "A model"}, ported from Keras."""', _IMPORTS],
        [f"WEIGHTS = Path(__file__).with_name({STATE_DICT!r})"],
        *map(_class_lines, inner),
        _class_lines(model, methods),
        [
            f"def build({arguments}):",
            '    """A new model, initialized as Keras does it."""',
            f"    model = {model.class_name}()",
            *indented(list(setup_lines(every))),
            f"    return model{'.train()' * bool(evaluating)}",
        ],
        [
            f"def pretrained({arguments}):",
            '    """A model with the weights that the Keras model had."""',
            "    model = build()",
            "    model.load_state_dict(torch.load(WEIGHTS))",
            "    return model",
        ],
        loss,
        *(
            [f"def {name}({key[0]}):", *indented(list(key[1:]))]
            for key, name in training.helpers.items()
        ),
        optimizer,
    ]
    source = "\n\n".join("\n".join(lines) for lines in sections) + "\n"
    inputs = members(graph.training.inputs["inputs"])
    drawn = (
        x.variable
        for x in every
        if x.variable.initializer and x.variable.initializer.name != "Constant"
    )
    return Port(
        model=source,
        keras_compat=library.source_for(_compat_names(source)),
        state={each.key: each.values for each in every},
        holes=translation.holes,
        image_inputs=[translation.is_image(graph.training, each) for each in inputs],
        image_targets=image_targets,
        in_keras_order=[
            key for key, x in attributes_of(model) if graph.moves_axes and x.takes_features
        ],
        has_sparse_gradients=any(x.is_sparse for _, x in attributes_of(model))
        or any(map(graph.is_gathered, graph.variables)),
        dropout_switched_off=[
            k for k, x in attributes_of(model) if x.mode == "evaluation" and not x.parameters
        ],
        has_penalty=bool(penalty),
        loads_weights=any(is_loaded(each) and not each.variable.is_constant for each in every),
        freezes_drawn_weights=any(not each.trainable for each in drawn),
    )


def _compat_names(source: str) -> set[str]:
    found = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if getattr(node.value, "id", "") == "keras_compat"}


def _class_lines(module: Module, methods: list[list[str]] | None = None) -> list[str]:
    body = [f'"""{module.doc}"""', ""] * bool(module.doc)
    if module.attributes or module.stored:
        body += [
            f"def __init__({', '.join(['self', *module.signature])}):",
            "    super().__init__()",
        ]
        body += indented([f"self.{name} = {name}" for name in module.stored])
        comments: set[str] = set()
        for attribute in module.attributes:
            if attribute.comment not in {"", *comments}:
                body.append(f"    # {attribute.comment}")
                comments.add(attribute.comment)
            body.append(f"    {_assignment(attribute)}")
    if not module.is_sequential:
        bodies = list(module.bodies.values())
        parameters = ", ".join(["self", *(each.hint for each in bodies[0].inputs)])
        body += ["", f"def forward({parameters}):", *indented(function_lines(bodies))]
    for lines in filter(None, methods or ()):
        body += ["", *lines]
    base = "nn.Sequential" if module.is_sequential else "nn.Module"
    return [f"class {module.class_name}({base}):", *indented(body[not body[0] :])]


def _assignment(attribute: Attribute) -> str:
    made = _expression(attribute)
    if attribute.form == "buffer":
        return f"self.register_buffer({attribute.name!r}, {made})"
    return f"self.{attribute.name} = " + (
        f"nn.Parameter({made})" if attribute.form == "parameter" else made
    )


def _expression(attribute: Attribute) -> str:
    module = attribute.module
    if not (module and module.container):
        return str(attribute.constructor)
    runs = itertools.groupby((each.constructor for each in module.attributes), lambda x: x.callee)
    items = [item for _, run in runs for item in _repeated(list(run))]
    if module.class_name == "nn.Sequential":
        return f"nn.Sequential({', '.join(items)})"
    is_one_loop = len(items) == 1 and items[0].startswith("*")
    return f"nn.ModuleList({items[0][2:-1] if is_one_loop else '[' + ', '.join(items) + ']'})"


def _repeated(made: list[Constructor]) -> Iterator[str]:
    """Calls of one class, as loops where they are alike or differ in one argument."""
    columns = list(zip(*(each.slots for each in made), strict=True))
    varying = [at for at, slots in enumerate(columns) if len({literal(x.value) for x in slots}) > 1]
    if len(varying) == 1 and len(set(map(str, made))) > 2:
        slots = columns[varying[0]]
        values = [slot.value for slot in slots]
        listed = literal(tuple(values))
        if (
            all(type(each) is int for each in values)
            and len(gaps := set(np.diff(values).tolist())) == 1
        ):
            gap = gaps.pop()
            listed = f"range({values[0]}, {values[-1] + gap}, {gap})"

        def named(given: list[Slot]) -> list[Slot]:
            return [Slot(x.name, Source("each")) if x is slots[0] else x for x in given]

        first = replace(
            made[0], positional=named(made[0].positional), keywords=named(made[0].keywords)
        )
        yield f"*({first} for each in {listed})"
        return
    for text, run in itertools.groupby(map(str, made)):
        count = len(list(run))
        yield f"*({text} for _ in range({count}))" if count > 1 else text


def _kept_in_evaluation(model: Module) -> list[str]:
    modes = {
        key: "follows" if attribute.module and len(attribute.module.bodies) > 1 else attribute.mode
        for key, attribute in attributes_of(model)
    }
    kept, following = ([key for key in modes if modes[key] == m] for m in ("evaluation", "follows"))
    return fewest_names(kept, ["", *following])


def _train_lines(evaluating: list[str]) -> list[str]:
    return [
        "def train(self, mode=True):",
        '    """In Keras these layers compute as in evaluation while the others train."""',
        "    super().train(mode)",
        *indented(list(for_each("self", evaluating, "module", ".eval()"))),
        "    return self",
    ] * bool(evaluating)


def _signature(translation: Translation) -> str:
    def shapes(function: Function, values: list[int]) -> str:
        found = []
        for index in values:
            shape = function.values[index].shape
            sizes = [
                str(shape[axis] or ("any" if axis else "N"))
                for axis in translation.order_of(function, index)
            ]
            found.append(f"({', '.join(sizes)}{',' * (len(sizes) == 1)})")
        return " and ".join(found)

    trace = translation.graph.training
    taken, given = (shapes(trace, members(x)) for x in (trace.inputs["inputs"], trace.outputs))
    return "\n    ".join(textwrap.wrap(f"Takes {taken}, and gives {given}.", 78))


def _loss_lines(translation: Translation) -> tuple[list[bool], list[str]]:
    """Which targets are images, and the functions for the loss."""
    graph = translation.graph
    function = graph.loss
    outputs = zip(members(function.inputs["output"]), members(graph.training.outputs), strict=False)
    images = [given for given, made in outputs if translation.is_image(graph.training, made)]
    targets = members(function.inputs["target"])
    is_image = [bool(images) and len(function.values[each].shape) == 4 for each in targets]
    moved = [*images, *itertools.compress(targets, is_image)]
    body = translation.free_function(function, dict.fromkeys(moved, channels_first(4)))
    parameters = [
        "output",
        "target" + "=None" * (not targets),
        *["weights"] * ("weights" in function.inputs),
    ]
    return is_image, [
        f"def compute_loss({', '.join(parameters)}):",
        *indented(function_lines([body])),
        "",
        "def loss():",
        '    """The loss, as a function of the model\'s output and the target."""',
        "    return compute_loss",
    ]
