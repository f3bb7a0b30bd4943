"""The scope of a verdict: what was the user's, what was twinrun's, and what was not looked at."""

from dataclasses import dataclass, field

from shared.config.schema import Config, Side, is_built_in
from shared.recipe import PARTS, Recipe
from shared.survey import Survey

_SIDES = {"tf": "Keras", "torch": "PyTorch"}
_STARTS = {
    "seeded": "the initial weights, from the seed",
    "normal": "the initial weights, standard normal",
    "keras": "the copying of Keras's initial weights to PyTorch",
}


@dataclass(frozen=True)
class Scope:
    yours: list[str] = field(default_factory=list)
    ours: list[str] = field(default_factory=list)
    not_looked_at: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        parts = {"yours": self.yours, "ours": self.ours, "not looked at": self.not_looked_at}
        return [f"  {label}: {'; '.join(items) or 'nothing'}" for label, items in parts.items()]


def scope_of(config: Config, surveys: dict[Side, Survey | None], precision: str) -> Scope:
    """A built-in model needs no survey. `precision` is the one that the models ran in."""
    scope = Scope()
    for side, survey in surveys.items():
        _add_side(scope, config, side, survey)
    (scope.yours if config.data.path else scope.ours).append("the data")
    if config.model.init in ("own", "keras"):
        scope.yours.append("the initial weights" + " of Keras" * (config.model.init == "keras"))
    if config.model.init in _STARTS:
        scope.ours.append(_STARTS[config.model.init])
    scope.ours.append(f"the loop, in {precision}, with its batches and random draws")
    if not config.model.built_in:
        scope.not_looked_at.append(
            "your scripts: their input pipelines, callbacks, and arguments of fit and Trainer"
        )
    if config.model.init == "keras":
        scope.not_looked_at.append("how the port gets its initial weights (model.init=own)")
    return scope


def _add_side(scope: Scope, config: Config, side: Side, survey: Survey | None) -> None:
    name, recipe = _SIDES[side], survey.recipe if survey else Recipe()
    if is_built_in(config.model.on(side)):
        scope.ours.append(f"the built-in {name} model")
    else:
        scope.yours.append(f"the {name} model")
    for part in PARTS:
        source = recipe.sources.get(part, "factory" if getattr(config, part).on(side) else "config")
        title = recipe.titles.get(part, f"{part}.{side}" if source == "factory" else "")
        origin = {
            "factory": "",
            "model": "its own ",
            "keras": "matched to Keras's ",
            "config": "the config's ",
        }[source]
        described = (origin + title).strip()
        if part == "optimizer" and source == "model" and recipe.follows_plan:
            described += ", at the config's rate"
        items = scope.yours if source in ("factory", "model") else scope.ours
        items.append(f"{name}'s {part} ({described})")
    scope.not_looked_at.extend([*recipe.set_aside, *(gap.what for gap in recipe.gaps)])
    for each in survey.low_precision if survey else ():
        scope.not_looked_at.append(f"the effect of {name}'s {each}")
