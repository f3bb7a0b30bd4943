"""Every key, with its type, its range and its default."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

from annotated_types import Interval

from twinrun.shared.errors import InputError

Count = Annotated[int, Interval(ge=1)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Fraction = Annotated[float, Interval(ge=0, lt=1)]
Framework = Literal["tf", "torch", "lightning", "torch_ddp", "tf_mirrored", "tf_ps", "torch_ps"]
Side = Literal["tf", "torch"]
Precision = Literal["float32", "float64", "bfloat16"]
Difference = Literal[
    "batchnorm_epsilon",
    "batchnorm_momentum",
    "batchnorm_variance",
    "layernorm_epsilon",
    "optimizer_epsilon",
    "optimizer_decay_rates",
    "sgd_momentum",
    "lstm_bias",
    "weight_constraint",
    "weight_averaging",
    "initializers",
    "sparse_updates",
    "recurrent_dropout",
    "monitored_metric",
]
"""The differences that `parity.accept` can name."""


def side_of(framework: Framework) -> Side:
    """Which model and which interpreter a framework uses."""
    return "tf" if framework.startswith("tf") else "torch"


def is_asynchronous(framework: Framework) -> bool:
    return framework in ("tf_ps", "torch_ps")


def is_built_in(factory: str | None) -> bool:
    return (factory or "").startswith(("tf_impl.", "torch_impl."))


def uses_horovod(framework: Framework, workers: int) -> bool:
    return workers > 1 and framework in ("tf", "torch")


@dataclass(frozen=True, kw_only=True)
class PerSide:
    """A value for the TensorFlow side and one for the PyTorch side."""

    tf: str | None = None
    torch: str | None = None

    def on(self, side: Side) -> str | None:
        return self.tf if side == "tf" else self.torch

    @property
    def sides(self) -> list[Side]:
        """Those that have a value."""
        return [side for side in get_args(Side) if self.on(side)]


@dataclass(frozen=True, kw_only=True)
class LayoutConfig:
    """The workers, and the hosts and devices that they run on."""

    workers: Annotated[int, Interval(ge=1, le=4096)] = 1
    """Replicas that train together. Under a launcher, the number that it started."""
    servers: Annotated[int, Interval(ge=1, le=256)] = 1
    """Parameter servers, for `tf_ps` and `torch_ps`."""
    hosts: str | None = None
    """`a:2,b:2`, or a hostfile. One of them is this host."""
    ssh_port: Annotated[int, Interval(ge=1, le=65535)] | None = None
    ssh_config: str | None = None
    """A file for `ssh -F`."""
    interface: str | None = None
    """Network interfaces or subnets, with commas. Each host uses the first that it has."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    share_gpus: bool = False
    """Workers may share a GPU. They then reduce over Gloo."""
    gpu_memory_mb: Count | None = None
    """For `tf_mirrored`: split one GPU into logical devices with this much memory each."""
    log_placement: bool = False
    """TensorFlow logs the device of each operation."""
    compression: Literal["none", "fp16"] = "none"
    """How gradients are compressed for all-reduce."""
    timeout_seconds: Annotated[float, Interval(ge=1, le=10**6)] = 600.0
    """How long a step, a stopped worker or a silent host may hold up the job."""
    threads: Count | None = None
    """Threads per worker. Unset: `OMP_NUM_THREADS`, else an equal share of the host's cores."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which data to read, and how to interpret it."""

    name: str | None = None
    """`mnist`, `fashion_mnist`, `mnist_sample`, or a torchvision classification set."""
    path: str | None = None
    """A file or folder to read in place of `name`."""
    load: str | None = None
    """`file.py:function`, which returns `fit`'s arguments in a dict. It replaces both of those."""
    task: Literal["auto", "classification", "regression"] = "auto"
    inputs: Literal["auto", "image", "vector", "tokens"] = "auto"
    shape: tuple[Count, ...] | None = None
    """One sample's shape, for flat rows: `[28,28,1]`."""
    label: str | None = None
    """A CSV's label column: its name, or its number from 1."""
    classes: Annotated[int, Interval(ge=2, le=1_000_000)] | None = None
    """The number of classes; a larger label is refused. Unset: inferred from the labels."""
    normalize: Literal["auto", "none", "pixels", "standardize"] = "auto"
    """`auto` brings an image's bytes into 0..1, `pixels` those of a vector too."""
    holdout: Count | None = None
    """Evaluate on this many samples from the head of the training set, and train on the rest."""
    eval_fraction: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    """The share drawn for evaluation from data that has no such split."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(PerSide):
    """The two models. `tf` and `torch` are factories: `file.py:function` or `module:function`."""

    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for both factories."""
    weights: str | None = None
    """A Keras weights file for `tf`. Both sides then start from it."""
    keras: Literal["2", "3"] | None = None
    """The Keras version. Unset: 3, unless the model asks for Keras 2 or builds only there."""
    init: Literal["seeded", "normal", "keras", "own"] = "seeded"
    """Initial weights. `seeded` (Keras's defaults) and `normal` are drawn from the seed; `keras`
    copies the Keras model's; `own` leaves each model as its factory built it."""
    pairs: dict[str, str] = field(default_factory=dict)
    """Keras layer name to PyTorch module name, for layers that do not pair by themselves."""
    keep_order: tuple[str, ...] = ()
    """PyTorch modules whose input is already in Keras's axis order."""
    channels: Literal["auto", "first", "stored"] = "auto"
    """Whether PyTorch gets its inputs with their last axis moved first, or as they are stored."""
    recipe: Literal["own", "config"] | None = None
    """The optimizer and loss that the model declares, or the config's. Unset: `own` for `check`
    and `compare` and with `data.load`, and otherwise `config`."""
    explicit_keys: tuple[str, ...] = ()
    """The `optimizer.*` and `loss.*` keys that the user set, which win over the model's own."""

    @property
    def built_in(self) -> bool:
        return is_built_in(self.tf) and is_built_in(self.torch)


@dataclass(frozen=True, kw_only=True)
class LossConfig(PerSide):
    """The loss. A factory in `tf` or `torch` replaces the other keys on that side."""

    name: Literal["auto", "cross_entropy", "squared_error", "absolute_error"] = "auto"
    label_smoothing: Fraction = 0.0


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(PerSide):
    """The optimizer. A factory in `tf` or `torch` replaces the other keys on that side.

    The keys mean what they mean in Keras, and an unset one has Keras's default.
    """

    name: Literal["adam", "adamw", "adadelta", "rmsprop", "sgd"] = "adam"
    lr: NonNegative = 0.001
    scale_with_workers: bool = False
    warmup_epochs: NonNegative = 0.0
    """The rate climbs from `lr` to `lr * workers` over this many epochs."""
    beta_1: Fraction | None = None
    beta_2: Fraction | None = None
    rho: Fraction | None = None
    epsilon: Positive | None = None
    momentum: Fraction | None = None
    nesterov: bool | None = None
    weight_decay: NonNegative | None = None
    clipnorm: Positive | None = None
    global_clipnorm: Positive | None = None
    clipvalue: Positive | None = None

    def __post_init__(self) -> None:
        for key in self.options:
            if key not in _OPTIONS_OF[self.name] + _COMMON_OPTIONS:
                raise InputError(
                    f"optimizer.{key} does not apply to {self.name}. "
                    "Remove it, or change optimizer.name."
                )
        if len(clips := [key for key in self.options if "clip" in key]) > 1:
            raise InputError(f"optimizer.{' and '.join(clips)} are both set. Keep one.")

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are set, as keyword arguments for a Keras optimizer."""
        keys = dict.fromkeys(sum(_OPTIONS_OF.values(), ()) + _COMMON_OPTIONS)
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}


_COMMON_OPTIONS = ("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
_OPTIONS_OF: dict[str, tuple[str, ...]] = {
    "adam": ("beta_1", "beta_2", "epsilon"),
    "adamw": ("beta_1", "beta_2", "epsilon"),
    "adadelta": ("rho", "epsilon"),
    "rmsprop": ("rho", "epsilon", "momentum"),
    "sgd": ("momentum", "nesterov"),
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The batch size, the length of a run, and when it saves checkpoints."""

    batch_size: Count = 32
    """Samples per worker and backward pass."""
    backward_passes: Annotated[int, Interval(ge=1, le=1024)] = 1
    """Batches whose gradients a worker adds up before a step."""
    epochs: Count = 1
    steps_per_epoch: Count | None = None
    """Set: epochs are cut from an endless reshuffled stream. Unset: an epoch is one pass."""
    workers_divide: Literal["nothing", "steps", "epochs"] = "nothing"
    """More workers get `steps_per_epoch // workers` steps, or `ceil(epochs / workers)` epochs."""
    max_steps: Count | None = None
    """Stop after this step. For `check`, the number of steps compared."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Unset: one at the end of each epoch."""
    checkpoint_seconds: Positive | None = None
    """Also save a checkpoint whenever the last one is this old."""
    log_weights_every: Count | None = None
    """Steps between logging the single-value weights to `metrics.jsonl`."""
    schedule_workers: Count | None = None
    """The worker count that scales the rate and divides the run, if not the layout's."""

    def __post_init__(self) -> None:
        if self.workers_divide == "steps" and self.steps_per_epoch is None:
            raise InputError(
                "train.workers_divide=steps needs train.steps_per_epoch. "
                "Set that, or train.workers_divide=nothing."
            )


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The arguments of Lightning's `Trainer` that change an update. They act on PyTorch only."""

    gradient_clip_val: NonNegative | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    """Unset: `norm`, which is that of all gradients together."""
    accumulate_grad_batches: Annotated[int, Interval(ge=1, le=1024)] = 1
    """Steps whose mean gradient makes one update. An epoch's last step always updates."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """Evaluation after each epoch."""

    max_samples: Count | None = None


@dataclass(frozen=True, kw_only=True)
class ParityConfig:
    """What `check` and `compare` require for a pass."""

    accept: tuple[Difference, ...] = ()
    """Differences that `check` lists and does not fail on."""
    margin: Positive | None = None
    """In points of accuracy (default 0.5), or for regression in percent of the loss (5)."""
    floor: Annotated[float, Interval(ge=0, le=1)] | None = None
    """The mean accuracy, 0..1, that every framework must reach."""
    baseline: str | None = None
    """An earlier `run` or `compare` folder; no framework may fall a margin below it."""
    target: Annotated[float, Interval(ge=0, le=1)] | None = None
    """Steps and seconds to this accuracy are reported. Unset: `floor`."""


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """The cases that `bench` times, and for how long."""

    workers: tuple[Count, ...] | None = None
    """Worker counts to time. This and the next two default to the experiment's one value."""
    batch_sizes: tuple[Count, ...] | None = None
    precisions: tuple[Precision, ...] | None = None
    repeats: Annotated[int, Interval(ge=1, le=100)] = 5
    warmup_seconds: NonNegative = 1.0
    seconds: Positive = 3.0
    """The length of the window that is timed."""
    check: bool = True
    """Run the parity check for each layout and batch size."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """All the settings of an experiment. A key is a field's dotted path: `train.epochs`."""

    name: str = "experiment"
    framework: Framework = "tf"
    frameworks: tuple[Framework, ...] | None = None
    """The first is the reference. Unset: `[tf,torch,lightning]`, or `[tf,torch]` for `check`."""
    precision: Precision = "float32"
    tf32: bool = False
    """Use TF32 on a GPU, for matrix products and convolutions on both sides."""
    compile: bool = False
    """Compile with XLA or `torch.compile`."""
    capture: bool = False
    """On a GPU, run each step as CUDA graphs in PyTorch and under XLA in Keras, where it can be."""
    semantics: Literal["keras", "native"] = "keras"
    """`native` gives PyTorch its own optimizers, BatchNorm and initial weights."""
    dropout: Literal["shared", "native"] = "shared"
    """`native` lets each framework draw its own masks."""
    seed: Annotated[int, Interval(ge=0, le=2**31 - 1)] = 0
    seeds: Annotated[int, Interval(ge=1, le=1000)] = 1
    out: str | None = None
    overwrite: bool = False
    resume: str | None = None
    restarts: Annotated[int, Interval(ge=0, le=1000)] = 0
    """How often a run that loses a worker goes on from its checkpoint."""
    timeline: bool = False
    tensorboard: bool = False
    ps_hosts: tuple[str, ...] | None = None
    """With the next three, starts one task of a parameter-server job by hand."""
    worker_hosts: tuple[str, ...] | None = None
    job_name: Literal["ps", "worker"] | None = None
    task_index: Annotated[int, Interval(ge=0, le=4095)] | None = None
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    script: PerSide = field(default_factory=PerSide)
    """For `check`: each side's training script and its arguments, as typed after `python`."""
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    parity: ParityConfig = field(default_factory=ParityConfig)
    bench: BenchConfig = field(default_factory=BenchConfig)
    python: PerSide = field(default_factory=PerSide)
    """Each side's interpreter. Unset: this one."""

    def __post_init__(self) -> None:
        names = self.frameworks
        if names is not None and (len(names) < 2 or len(set(names)) < len(names)):
            raise InputError(
                f"frameworks=[{','.join(names)}] must name two or more different frameworks, "
                "such as frameworks=[tf,torch]."
            )

    @property
    def dtype(self) -> Precision:
        """The dtype of weights and data. Mixed bfloat16 keeps them in float32."""
        return "float32" if self.precision == "bfloat16" else self.precision

    @property
    def explicit_options(self) -> dict[str, Any]:
        """Those of `optimizer.options` that the user set."""
        options = self.optimizer.options
        return {k: v for k, v in options.items() if f"optimizer.{k}" in self.model.explicit_keys}

    @property
    def rate_is_explicit(self) -> bool:
        """Whether the user set the learning rate, or had it scaled with the workers."""
        keys = ["lr", "scale_with_workers", "warmup_epochs"]
        keys = keys if self.optimizer.scale_with_workers else ["lr"]
        return any(f"optimizer.{key}" in self.model.explicit_keys for key in keys)

    def on(self, framework: Framework, **layout: Any) -> "Config":
        return replace(self, framework=framework, layout=replace(self.layout, **layout))

    def with_recipe(self, default: Literal["own", "config"]) -> "Config":
        """A copy with `model.recipe` set to `default`, unless the user has set it."""
        return replace(self, model=replace(self.model, recipe=self.model.recipe or default))
