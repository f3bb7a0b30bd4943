"""What twinrun replaces or does not execute, in `check` and `compare` alike."""

from collections.abc import Iterator

from twinrun.shared.config.schema import Config
from twinrun.shared.model.recipe import Part
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Stage
from twinrun.shared.parity.sides import Sides

_STAGES_OF: dict[Part, set[Stage]] = {
    "loss": {"loss", "gradient"},
    "optimizer": {"update", "state", "schedule"},
}
LOCAL_HOOKS = Finding(
    "gradient_hook",
    "A gradient hook acts on each worker's and each pass's own gradient, and Keras's optimizer on "
    "their average.",
    "Do it in the optimizer, or use one worker and one backward pass.",
)


def averages_gradients(config: Config) -> bool:
    return config.layout.workers * config.train.backward_passes > 1


def review(sides: Sides, evidence: Evidence) -> None:
    for gap in (gap for info in sides.infos for gap in info.recipe.unexecuted):
        evidence.doubts.append(Finding("unexecuted", "{text}", text=gap.words))
        evidence.excused.update(*(_STAGES_OF[part] for part in gap.parts))
    sources = {info.recipe.sources["optimizer"] for info in sides.infos}
    # Against a model's own optimizer, nothing says that the config's is the other side's real one.
    if sources == {"model", "config"} and sides.config.semantics != "native":
        evidence.excused |= _STAGES_OF["optimizer"]
    evidence.doubt_unless_accepted(_outside_the_step(sides))
    evidence.warnings += _warnings(sides)


def _outside_the_step(sides: Sides) -> Iterator[Finding]:
    """What Keras's optimizer does, and a PyTorch port does in its own loop if at all."""
    unseen = "twinrun cannot see whether the other side's loop does the same."
    for side, info in sides.each():
        if layers := [layer.name for layer in info.description.layers if layer.constrained]:
            words = "There is a constraint on the weights of {layers} in {side}"
            yield Finding("weight_constraint", words, unseen, layers=layers, side=side)
        if info.averages_weights:
            words = "The Keras optimizer averages the weights (use_ema)"
            yield Finding("weight_averaging", words, unseen)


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
