"""A model's recipe: which optimizer and loss it trains with, and where each came from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twinrun.shared.config.schema import Config, Side

Part = Literal["optimizer", "loss"]
Source = Literal["factory", "model", "keras", "config"]
"""A user's factory; the model's declaration; a copy of the Keras model's; the config."""

_RATE_KEYS = ("lr", "scale_with_workers", "warmup_epochs")
PAST_THE_END = (ValueError, LookupError, ArithmeticError)
"""What a scheduler may raise when it is stepped beyond its last step, as OneCycleLR does."""
HORIZON = 200_000
"""The least number of steps over which a learning-rate schedule is compared."""
_MAX_HORIZON = 2_000_000


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """What `torch_impl.optimizers` needs to reproduce a Keras optimizer."""

    name: str
    options: dict[str, Any]
    rates: list[float]
    """The learning rate at each step. The last one holds from there on."""
    undecayed: list[str]
    """The tensors that are excluded from weight decay."""


@dataclass(frozen=True, kw_only=True)
class LossSpec:
    """A loss that both sides can compute alike."""

    name: str
    label_smoothing: float = 0.0
    delta: float = 1.0
    """The threshold of the Huber loss."""


@dataclass(frozen=True)
class Unexecuted:
    """Training code that the model declares and twinrun cannot run. It rules out a pass."""

    what: str
    advice: str
    parts: list[Part]
    """What it could have changed."""

    @property
    def words(self) -> str:
        return f"twinrun did not execute {self.what}. {self.advice}"


@dataclass(kw_only=True)
class Recipe:
    """Where the optimizer and the loss came from, recorded while a replica builds them."""

    sources: dict[Part, Source] = field(default_factory=dict)
    titles: dict[Part, str] = field(default_factory=dict)
    follows_plan: bool = True
    """The learning rate is the config's."""
    set_aside: list[str] = field(default_factory=list)
    """What the model declares, and the user's keys replaced."""
    unexecuted: list[Unexecuted] = field(default_factory=list)
    optimizer_spec: OptimizerSpec | None = None
    loss_spec: LossSpec | None = None
    """This and `optimizer_spec` are the Keras model's, where PyTorch can reproduce them."""

    def chose(self, part: Part, source: Source, title: str) -> None:
        self.sources[part] = source
        self.titles[part] = title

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
    """The optimizer's settings that the user gave, except the rate, under Keras's names."""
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

    return int(min(max(1.1 * largest(settings) * steps_each, HORIZON), _MAX_HORIZON))
