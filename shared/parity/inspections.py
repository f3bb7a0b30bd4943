"""What twinrun replaces or skips in `check` and `compare` alike, looked at apart from training."""

from collections.abc import Iterator

from twinrun.shared.config.schema import Config
from twinrun.shared.model.recipe import Part
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.measures import Cause, Stage
from twinrun.shared.parity.sides import Sides

_STAGES_OF: dict[Part, set[Stage]] = {
    "loss": {"loss", "gradient"},
    "optimizer": {"update", "state", "schedule"},
}
LOCAL_HOOKS = (
    "A gradient hook acts on each worker's and each pass's own gradient, and Keras's optimizer on "
    "their average. Do it in the optimizer, or use one worker and one backward pass."
)


def averages_gradients(config: Config) -> bool:
    return config.layout.workers * config.train.backward_passes > 1


def inspect(sides: Sides, evidence: Evidence) -> None:
    for gap in (gap for _, info in sides.each() for gap in info.recipe.unexecuted):
        evidence.doubts.append(gap.words)
        evidence.excused.update(*(_STAGES_OF[part] for part in gap.parts))
    sources = {info.recipe.sources["optimizer"] for _, info in sides.each()}
    # Against a model's own optimizer, nothing says that the config's is the other side's real one.
    if sources == {"model", "config"} and sides.config.semantics != "native":
        evidence.excused |= _STAGES_OF["optimizer"]
    evidence.doubt(_outside_the_step(sides))
    evidence.warnings += _warnings(sides)


def _outside_the_step(sides: Sides) -> Iterator[Cause]:
    """What a PyTorch port does in its own loop, if at all."""
    unseen = "twinrun cannot see whether the other side's loop does the same."
    for name, info in sides.each():
        if layers := [layer.name for layer in info.description.layers if layer.constrained]:
            words = f"There is a constraint on the weights of {', '.join(layers)} in {name}"
            yield Cause("weight_constraint", words, unseen)
        if info.averages_weights:
            words = "The Keras optimizer averages the weights (use_ema)"
            yield Cause("weight_averaging", words, unseen)


def _warnings(sides: Sides) -> Iterator[str]:
    for name, info in sides.each():
        yield from (f"{name} warns: {warning}" for warning in info.warnings)
        if info.description.unused:
            yield f"The {name} model never uses {', '.join(info.description.unused)}."
        if info.eval_undone:
            yield (
                f"{', '.join(info.eval_undone)} in {name} was built in eval mode, and trains "
                "here, as it would after a plain loop's model.train()."
            )


def warnings_of_a_check(sides: Sides) -> Iterator[str]:
    theirs, ours = sides.their_info.tf32, sides.our_info.tf32
    if apart := [use for use in ours if ours[use] != theirs[use]]:
        states = ("on" if side[apart[0]] else "off" for side in (theirs, ours))
        yield f"On a GPU, TF32 for {' and '.join(apart)} would be {sides.both(*states)}."
    for name, info in sides.each():
        if fused := info.description.fused_dropout:
            yield sides.in_users_names(
                f"Dropout in recurrent or attention layers was switched off in {name} "
                f"({', '.join(fused)}). It was compared by its rate and its effect."
            )
