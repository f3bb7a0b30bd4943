"""What twinrun replaces or does not execute, in `check` and `compare` alike."""

from collections.abc import Collection, Iterator
from typing import cast

from twinrun.shared.config.schema import Config, Framework, side_of
from twinrun.shared.model.recipe import Part
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Stage
from twinrun.shared.parity.sides import Sides

_STAGES_OF: dict[Part, set[Stage]] = {
    "loss": {"loss", "gradient"},
    "optimizer": {"update", "state", "schedule"},
}
_UNSEEN = "twinrun cannot see whether the other side's loop does the same."
LOCAL_HOOKS = Finding(
    "gradient_hook",
    "A gradient hook or a train_step acts on each worker's and each pass's own gradient, and "
    "Keras's optimizer or a Trainer on their average.",
    "Do it in the optimizer, or use one worker and one backward pass.",
)


def averages_gradients(config: Config) -> bool:
    return config.layout.workers * config.train.backward_passes > 1


def review(
    sides: Sides,
    evidence: Evidence,
    *,
    averages_compared: bool = False,
    proven_layers: Collection[str] = (),
) -> None:
    """`proven_layers` are those that the candidate was seen to constrain as the reference does."""
    for gap in (gap for info in sides.infos for gap in info.recipe.unexecuted):
        evidence.doubts.append(Finding("unexecuted", "{text}", text=gap.words))
        evidence.excused.update(*(_STAGES_OF[part] for part in gap.parts))
    sources = {info.recipe.sources["optimizer"] for info in sides.infos}
    # Against a model's own optimizer, nothing says that the config's is the other side's real one.
    if sources == {"model", "config"} and sides.config.semantics != "native":
        evidence.excused |= _STAGES_OF["optimizer"]
    evidence.doubt_unless_accepted(_constraints(sides, proven_layers))
    _review_averaging(sides, evidence, averages_compared)
    evidence.warnings += _warnings(sides)


def _constraints(sides: Sides, proven_layers: Collection[str]) -> Iterator[Finding]:
    for (side, info), proven in zip(sides.each(), (proven_layers, ()), strict=True):
        constrained = (layer.name for layer in info.description.layers if layer.constrained)
        if layers := [name for name in constrained if name not in proven]:
            words = "There is a constraint on the weights of {layers} in {side}"
            yield Finding("weight_constraint", words, _UNSEEN, layers=layers, side=side)


def _review_averaging(sides: Sides, evidence: Evidence, compared: bool) -> None:
    in_keras = (i for side, i in sides.each() if side_of(cast(Framework, side)) == "tf")
    if not any(info.averages_weights for info in in_keras):
        return
    # An optimizer that twinrun matched to Keras's says nothing of what the port does.
    own = all(info.recipe.sources["optimizer"] in ("factory", "model") for info in sides.infos)
    if compared and own and all(info.averages_weights for info in sides.infos):
        words = (
            "The averaged weights were compared. A PyTorch loop must end with {call}, as fit does."
        )
        evidence.note(Finding("weight_averaging", words, call="finalize_variable_values()"))
    else:
        words = "The Keras optimizer averages the weights (use_ema)"
        evidence.doubt_unless_accepted([Finding("weight_averaging", words, _UNSEEN)])


def _warnings(sides: Sides) -> Iterator[Finding]:
    for side, info in sides.each():
        for text in info.warnings:
            yield Finding("framework", "{side} warns: {text:verbatim}", side=side, text=text)
        if unused := info.description.unused:
            words = "The {side} model never uses {weights:verbatim}."
            yield Finding("unused", words, side=side, weights=unused)
        if info.eval_undone:
            words = (
                "{modules:verbatim} in {side} was built in eval mode, and trains here, as it would "
                "after a plain loop's model.train()."
            )
            yield Finding("eval_undone", words, side=side, modules=info.eval_undone)
