"""A side's optimizer and loss: where each came from, and what of the model's own was not used."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twinrun.shared.config.schema import Config, Side

Part = Literal["optimizer", "loss"]
Source = Literal["factory", "model", "keras", "config"]
"""A user's factory; the model's own declaration; our match of the Keras model's; the config."""

_RATE_KEYS = ("lr", "scale_with_workers", "warmup_epochs")
PAST_THE_END = (ValueError, LookupError, ArithmeticError)
"""What a scheduler may raise when it is stepped beyond its last step, as OneCycleLR does."""
HORIZON, _LONGEST_HORIZON = 200_000, 2_000_000
"""For how many steps a schedule is followed, at least and at most."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """A Keras optimizer, as `torch_impl.optimizers` can repeat it."""

    name: str
    options: dict[str, Any]
    rates: list[float]
    """For each step; the last one holds from there on."""
    undecayed: list[str]
    """The tensors that are excluded from weight decay."""


@dataclass(frozen=True, kw_only=True)
class LossSpec:
    """A loss that both sides can compute alike."""

    name: str
    label_smoothing: float = 0.0
    delta: float = 1.0
    """Huber's."""


@dataclass(frozen=True)
class Unexecuted:
    """Something that the model declares and twinrun did not execute, through no wish of the
    user's. A stand-in took its place, so no verdict can be a pass."""

    what: str
    advice: str
    parts: list[Part]
    """What it could have changed."""

    @property
    def words(self) -> str:
        return f"twinrun did not execute {self.what}. {self.advice}"


@dataclass(kw_only=True)
class Recipe:
    """Filled in while a replica builds its optimizer and loss."""

    sources: dict[Part, Source] = field(default_factory=dict)
    titles: dict[Part, str] = field(default_factory=dict)
    follows_plan: bool = True
    """The learning rate is the config's."""
    set_aside: list[str] = field(default_factory=list)
    """What the model declares, and the user's keys replaced."""
    unexecuted: list[Unexecuted] = field(default_factory=list)
    optimizer_spec: OptimizerSpec | None = None
    loss_spec: LossSpec | None = None
    """The two are the Keras model's own, where PyTorch can match them."""

    def chose(self, part: Part, source: Source, title: str) -> None:
        self.sources[part], self.titles[part] = source, title

    def takes_own(self, config: Config, side: Side, part: Part, declared: str) -> bool:
        """Whether the model's `declared` optimizer or loss is to be used. If not, notes why."""
        if getattr(config, part).on(side) or replaced_by_keys(config, part):
            self.set_aside.append(declared)
            return False
        if config.model.recipe != "own":
            self.skip(config, declared, [part], "model.recipe=own uses it.")
        return config.model.recipe == "own"

    def skip(self, config: Config, declared: str, parts: list[Part], advice: str) -> None:
        """Notes that something declared is not executed."""
        if config.model.recipe == "config":
            self.set_aside.append(declared)
        else:
            self.unexecuted.append(Unexecuted(declared, advice, parts))

    @property
    def notes(self) -> list[str]:
        replaced = (f"twinrun set aside {each}, as the config asks." for each in self.set_aside)
        return [*replaced, *(gap.words for gap in self.unexecuted)]


OVERRIDE_ADVICE = (
    "Give what it computes as loss.* or optimizer.* factories, and set it aside with "
    "model.recipe=config."
)


def replaced_by_keys(config: Config, part: Part) -> bool:
    """Whether the user's keys name another optimizer or loss, and do not just change a setting."""
    keys = config.model.explicit_keys
    if part == "optimizer":
        return "optimizer.name" in keys
    named = "loss.name" in keys and config.loss.name != "auto"
    return named or "loss.label_smoothing" in keys


def explicit_options(config: Config) -> dict[str, Any]:
    """The optimizer's settings that the user gave, the rate apart, under Keras's names."""
    options = config.optimizer.options
    return {k: v for k, v in options.items() if f"optimizer.{k}" in config.model.explicit_keys}


def rate_is_explicit(config: Config) -> bool:
    given = [key for key in _RATE_KEYS if f"optimizer.{key}" in config.model.explicit_keys]
    return "lr" in given or (bool(given) and config.optimizer.scale_with_workers)


def horizon(settings: Any, steps_each: int = 1) -> int:
    """For how many steps to follow a schedule: past the largest count among its settings."""

    def largest(value: Any) -> float:
        if isinstance(value, dict):
            return largest([*value, *value.values()])
        if isinstance(value, list | tuple):
            return max(map(largest, value), default=0)
        return value if isinstance(value, int | float) else 0

    return int(min(max(1.1 * largest(settings) * steps_each, HORIZON), _LONGEST_HORIZON))
