"""The scope of a verdict: what was the user's, what was twinrun's, and what was not looked at."""

from dataclasses import dataclass, field
from typing import Any

from twinrun.shared.config.schema import Config, Side, is_built_in
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.recipe import Recipe

_SIDES = {"tf": "Keras", "torch": "PyTorch"}
_PARTS = {"model": "models", "optimizer": "optimizers", "loss": "losses"}
_ORIGINS = {
    "factory": "",
    "model": "the model's own",
    "keras": "matched to Keras's",
    "config": "the config's",
}
_STARTS = {
    "seeded": "the initial weights, from the seed",
    "normal": "the initial weights, standard normal",
    "keras": "the copying of Keras's initial weights to PyTorch",
}


@dataclass(frozen=True)
class Scope:
    """Phrases for the parts of an experiment, by whose they were. `ours` are twinrun's."""

    yours: list[str] = field(default_factory=list)
    ours: list[str] = field(default_factory=list)
    not_looked_at: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        parts = {"yours": self.yours, "ours": self.ours, "not looked at": self.not_looked_at}
        return [f"  {label}: {'; '.join(items) or 'nothing'}" for label, items in parts.items()]


def scope_of(
    config: Config,
    infos: dict[Side, ModelInfo | None],
    precision: str,
    samples: tuple[int, int] = (0, 0),
) -> Scope:
    """A built-in model needs no `ModelInfo`. `precision` is the one that the models ran in.

    `samples` says how many of how many training samples were used, if not all.
    """
    scope = Scope()
    skipped = scope.not_looked_at
    for part, plural in _PARTS.items():
        found = {f"{_SIDES[s]}'s {part}": _part(config, s, infos[s], part) for s in infos}
        if len(found) > 1 and len(alike := set(found.values())) == 1:
            found = {f"both {plural}": alike.pop()}
        for name, (users, detail) in found.items():
            (scope.yours if users else scope.ours).append(f"{name} ({detail})" if detail else name)
    for side, info in ((side, info) for side, info in infos.items() if info):
        skipped += [*info.recipe.set_aside, *(gap.what for gap in info.recipe.unexecuted)]
        skipped += [f"the effect of {_SIDES[side]}'s {each}" for each in info.low_precision]
    if config.data.path or config.data.load:
        scope.yours.append("the data")
    else:
        made_up = ", made up from the Keras model's input spec" * (not config.data.name)
        scope.ours.append(f"the data{made_up}")
    if config.model.init in ("own", "keras"):
        scope.yours.append("the initial weights" + " of Keras" * (config.model.init == "keras"))
    if config.model.init in _STARTS:
        scope.ours.append(_STARTS[config.model.init])
    scope.ours.append(f"the loop, in {precision}, with its batches and random draws")
    if not config.model.built_in:
        skipped.append(
            "your scripts: their input pipelines, callbacks, and arguments of fit and Trainer"
        )
    if config.model.init == "keras":
        skipped.append("how the port gets its initial weights (model.init=own)")
    if (config.data.path or config.data.load) and samples[0] < samples[1]:
        skipped.append("all but {:,} of {:,} training samples".format(*samples))
    return scope


def _part(config: Config, side: Side, info: ModelInfo | None, part: Any) -> tuple[bool, str]:
    """Whether a side's model, optimizer or loss is the user's, and what it is."""
    if part == "model":
        built_in = is_built_in(config.model.on(side))
        return not built_in, "built in" * built_in
    recipe = info.recipe if info else Recipe()
    source = recipe.sources.get(part, "factory" if getattr(config, part).on(side) else "config")
    described = f"{_ORIGINS[source]} {recipe.titles.get(part, '')}".strip()
    if part == "optimizer" and source == "model" and recipe.follows_plan:
        described += ", at the config's rate"
    return source in ("factory", "model"), described
