"""A model's recipe: which optimizer and loss it trains with, and where each came from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twinrun.shared.config.schema import Config, Side

Part = Literal["optimizer", "loss"]
Source = Literal["factory", "model", "keras", "config"]
"""Where a part came from. `model` declares it itself; `keras` is a copy of the Keras model's."""

SCHEDULER_EXHAUSTED = (ValueError, LookupError, ArithmeticError)
"""What a scheduler may raise when it is stepped beyond its last step, as OneCycleLR does."""
MIN_SCHEDULE_STEPS = 200_000
"""The least number of steps over which a learning-rate schedule is compared."""
_MAX_SCHEDULE_STEPS = 2_000_000
OVERRIDE_ADVICE = (
    "Give what it computes as loss.* or optimizer.* factories, and set it aside with "
    "model.recipe=config."
)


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
    """A term of a loss, which both sides can compute alike."""

    name: str
    label_smoothing: float = 0.0
    delta: float = 1.0
    """The threshold of the Huber loss."""
    ignore_class: int | None = None
    output: str = "output"
    """The neutral name of the output."""
    target: int = 0
    """The position of the target."""
    weight: float = 1.0


@dataclass(frozen=True)
class Unexecuted:
    """Training code that the model declares and twinrun cannot run. It rules out a pass."""

    what: str
    advice: str
    parts: list[Part]
    """Which of the optimizer and the loss it could have changed."""

    @property
    def words(self) -> str:
        return f"twinrun did not execute {self.what}. {self.advice}"


@dataclass(kw_only=True)
class Recipe:
    """Where the optimizer and the loss came from, recorded while a replica builds them."""

    sources: dict[Part, Source] = field(default_factory=dict)
    titles: dict[Part, str] = field(default_factory=dict)
    follows_plan: bool = True
    """Each step's learning rate comes from the config, and not from the optimizer's schedule."""
    set_aside: list[str] = field(default_factory=list)
    """What the model declares but the config replaces, in words."""
    unexecuted: list[Unexecuted] = field(default_factory=list)
    optimizer_spec: OptimizerSpec | None = None
    loss_specs: list[LossSpec] | None = None
    """This and `optimizer_spec` are the Keras model's, where PyTorch can reproduce them."""

    def chose(self, part: Part, source: Source, title: str) -> None:
        self.sources[part] = source
        self.titles[part] = title

    def takes_own(self, config: Config, side: Side, part: Part, declared: str) -> bool:
        """Whether the model's `declared` optimizer or loss is to be used. If not, notes why."""
        # These keys name another optimizer or loss. The rest only change one of its settings.
        replacing = {"optimizer.name"} if part == "optimizer" else {"loss.label_smoothing"}
        if part == "loss" and config.loss.name != "auto":
            replacing.add("loss.name")
        if getattr(config, part).on(side) or replacing & set(config.model.explicit_keys):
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


def schedule_length(settings: Any, steps_each: int = 1) -> int:
    """How many steps of a schedule to compare: a little past the largest number in `settings`."""

    def largest(value: Any) -> float:
        if isinstance(value, dict):
            return largest([*value, *value.values()])
        if isinstance(value, list | tuple):
            return max(map(largest, value), default=0)
        return value if isinstance(value, int | float) else 0

    return int(
        min(max(1.1 * largest(settings) * steps_each, MIN_SCHEDULE_STEPS), _MAX_SCHEDULE_STEPS)
    )
