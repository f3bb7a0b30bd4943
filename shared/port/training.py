"""The parts of `model.py` that train the module: penalty, constraints, optimizer and schedule."""

from collections.abc import Iterator
from typing import Any

from twinrun.shared.port import library
from twinrun.shared.port.code import Slot, Source, as_words, identifier, literal
from twinrun.shared.port.graph import Spec
from twinrun.shared.port.parameter_groups import groups_of
from twinrun.shared.port.program import Constructor, UnsupportedError
from twinrun.shared.port.statements import function_lines, indented, text_of
from twinrun.shared.port.tensors import Held, as_list, reference
from twinrun.shared.port.translation import Translation

_WITHOUT_EFFECT = (
    *("name", "learning_rate", "loss_scale_factor", "jit_compile", "is_legacy_optimizer"),
    *("exclude_layers", "exclude_embeddings"),  # These show in each variable's `group`.
)
_TOP_LEVEL = ("build", "pretrained", "loss", "optimizer", "model", "compute_loss", "weights")


class Training:
    """Writes those parts. `helpers` collects the functions that they call."""

    def __init__(self, translation: Translation, every: list[Held]) -> None:
        self._translation = translation
        self._graph = translation.graph
        self._every = every
        self._trained = [x for x in every if x.variable.trainable and not x.parameter.unused]
        self.helpers: dict[tuple[str, ...], str] = {}
        """By its parameter and statements, each function's name."""

    @property
    def constrains(self) -> bool:
        return any(each.variable.constraint for each in self._trained)

    def penalty_lines(self, *, has_added_loss: bool) -> Iterator[str]:
        regularized = {each: spec for each in self._trained if (spec := each.variable.regularizer)}
        templates = {each: self._regularizer(each, spec) for each, spec in regularized.items()}
        terms = ["self.added_loss"] * has_added_loss
        assignments: list[str] = []
        for factor, template in dict.fromkeys(term for each in templates.values() for term in each):
            chosen = [each for each in templates if (factor, template) in templates[each]]
            total = template.format(reference("self", chosen[0].key))
            if len(chosen) > 1:
                name = identifier("weights", [line.split()[0] for line in assignments])
                assignments.append(f"{name} = {as_list('self', self._every, chosen)}")
                total = f"sum({template.format('weight')} for weight in {name})"
            terms.append(total if factor is None else f"{factor!r} * {total}")
        if terms:
            what = ["the last pass's added losses"] * has_added_loss + ["the regularizers"] * bool(
                templates
            )
            yield "def penalty(self):"
            yield f'    """For the loss: {" and ".join(what)}."""'
            yield from indented([*assignments, f"return {' + '.join(terms)}"])

    def constraint_lines(self) -> Iterator[str]:
        if self.constrains:
            yield "@torch.no_grad()"
            yield "def constrain(self):"
            yield '    """Keras\'s constraints, on its axes. They run after each optimizer step."""'
        for each in self._trained:
            if spec := each.variable.constraint:
                view = self._view(each).format(reference("self", each.key))
                yield f"    {self._constraint(spec, view, each.parameter.index)}"

    def _view(self, held: Held) -> str:
        """A template for the tensor with Keras's axes. A GRU's bias, which is two, has none."""
        if held.parameter.view:
            return held.parameter.view
        words = as_words(f"a constraint or regularizer on {held.key}")
        return text_of(self._translation.not_ported(words, Source("{}")))

    def optimizer_lines(self) -> Iterator[str]:
        yield "def optimizer(model):"
        try:
            lines = list(self._optimizer_body())
        except UnsupportedError as error:
            lines = [f"return {text_of(self._translation.not_ported(str(error), Source('model')))}"]
        if self._graph.schedule:
            yield '    """The optimizer, and its scheduler. Step both after each batch."""'
        yield from indented(lines)

    def _optimizer_body(self) -> Iterator[str]:
        groups = groups_of(self._graph.optimizer, self._trained)
        parameters = "model.parameters()"
        if groups:
            yield "groups = ["
            for group, chosen in groups:
                listed = as_list("model", self._every, chosen)
                settings = "".join(f", {key!a}: {literal(value)}" for key, value in group.items())
                yield f'    {{"params": {listed}{settings}}},'
            yield "]"
            yield 'grouped = {weight for group in groups for weight in group["params"]}'
            yield "others = [weight for weight in model.parameters() if weight not in grouped]"
            parameters = '[{"params": others}, *groups]'
        made = self._optimizer(parameters)
        schedule = self._graph.schedule
        if not (schedule or self.constrains):
            yield f"return {made}"
            return
        yield f"optimizer = {made}"
        if self.constrains:
            yield "optimizer.register_step_post_hook(lambda *_: model.constrain())"
        if schedule:
            yield f"schedule = {self._schedule(schedule)}"
            yield "# The schedule gives the whole rate, which LambdaLR multiplies by the 1.0 above."
        yield (
            "return optimizer"
            + ", torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)" * bool(schedule)
        )

    def _optimizer(self, parameters: str) -> str:
        spec = self._graph.optimizer
        defaults = library.defaults_of(spec.name)
        if defaults is None or "lr" not in defaults:
            raise UnsupportedError(f"the optimizer {spec.name}")
        given = {key: value for key, value in spec.settings.items() if key not in _WITHOUT_EFFECT}
        if not given.get("use_ema"):
            given = {key: value for key, value in given.items() if not key.startswith("ema_")}
        given["weight_decay"] = given.get("weight_decay") or 0.0
        if not given.get("decay"):  # Keras 2's.
            given.pop("decay", None)
        changed = _changed(spec.name, given, defaults)
        callee = f"keras_compat.{spec.name}"
        steady = not (self._graph.schedule and changed.get("momentum"))
        if spec.name == "SGD" and changed.keys() <= {"momentum", "nesterov"} and steady:
            callee = "torch.optim.SGD"  # They differ only once the rate changes under a momentum.
            changed = changed if changed.get("momentum") else {}
        settings = {"lr": spec.settings["learning_rate"]} | changed
        return (
            f"{callee}({parameters}, {', '.join(f'{k}={literal(v)}' for k, v in settings.items())})"
        )

    def _schedule(self, spec: Spec) -> str:
        if spec.function:
            body = function_lines([self._translation.free_function(spec.function)])
            lines = [
                "step = torch.tensor(step)",
                *body[:-1],
                f"return float({body[-1].removeprefix('return ')})",
            ]
            return self._helper(spec.name, "step", lines)
        if (defaults := library.defaults_of(spec.name)) is None:
            raise UnsupportedError(spec.name)
        given = {key: value for key, value in spec.settings.items() if key != "name"}
        changed = _changed(spec.name, given, defaults)
        return str(
            Constructor(f"keras_compat.{spec.name}", [], [Slot(*x) for x in changed.items()])
        )

    def _regularizer(self, held: Held, spec: Spec) -> list[tuple[float | None, str]]:
        """Its terms, each a factor and a template."""
        if spec.function:
            return [(None, f"{self._traced(spec)}({self._view(held)}{held.parameter.index})")]
        sums = {"l1": "{}.abs().sum()", "l2": "{}.square().sum()"}
        return [(float(spec.settings[k]), sums[k]) for k in sums if spec.settings.get(k)]

    def _constraint(self, spec: Spec, view: str, index: str) -> str:
        """Keras's own constraints need no `index`, since they ignore the order along an axis."""
        if spec.function and index:
            return f"{view}{index} = {self._traced(spec)}({view}{index})"
        if spec.function:
            return f"{view}.copy_({self._traced(spec)}({view}))"
        if spec.name == "NonNeg":
            return f"{view}.clamp_(min=0)"
        settings = {"min_value": 1, "max_value": 1} if spec.name == "UnitNorm" else {}
        names = {"axis": "dim", "min_value": "low", "max_value": "high", "rate": "rate"}
        given = (
            f"{names[key]}={literal(value)}" for key, value in (spec.settings | settings).items()
        )
        return f"keras_compat.limit_norm_({view}, {', '.join(given)})"

    def _traced(self, spec: Spec) -> str:
        assert spec.function
        return self._helper(
            spec.name, "weight", function_lines([self._translation.free_function(spec.function)])
        )

    def _helper(self, name: str, parameter: str, lines: list[str]) -> str:
        fresh = identifier(
            name, {*_TOP_LEVEL, *self.helpers.values(), parameter, "schedule"}, "function"
        )
        return self.helpers.setdefault((parameter, *lines), fresh)


def _changed(owner: str, given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    for key in given.keys() - defaults.keys():
        raise UnsupportedError(f"the setting {as_words(key)} of {owner}")
    return {key: value for key, value in given.items() if value != defaults[key]}
