"""The difference between two optimizer formulas, in words."""

from twinrun.shared.model.optimizer import AVERAGING, OptimizerSettings
from twinrun.shared.parity.causes.optimizer_formulas import EPSILON_PLACES, Formula
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import split_name
from twinrun.shared.parity.sides import Pair, Sides

_ACCEPTABLE_FIELDS = {
    "optimizer_epsilon": ("epsilon", "epsilon_style"),
    "optimizer_decay_rates": ("beta_1", "beta_2", "rho"),
    "sgd_momentum": ("momentum_style",),
    "lstm_bias": ("trained_biases",),
}
_TITLES = {
    title.lower(): title
    for title in ("Adam", "Adamax", "Nadam", "Adadelta", "Adagrad", "RMSprop", "SGD")
}
_CLIPS = {"clipnorm": "each tensor's norm", "global_clipnorm": "the global norm of all tensors"}


def accepted_fields(sides: Sides) -> list[str]:
    """The fields of a `Formula` that `parity.accept` lets differ."""
    return [name for kind in sides.accepted for name in _ACCEPTABLE_FIELDS.get(kind, ())]


def formula_causes(formulas: Pair[Formula], layer: str) -> list[Finding]:
    reference, candidate = formulas
    titles = formulas.map(lambda formula: _TITLES.get(formula.kind, formula.kind))
    if reference.kind != candidate.kind:
        fix = "Use the same optimizer."
        return [Finding("optimizer", "the optimizer is {titles}", fix, titles=titles)]
    differing = reference.differences(candidate)
    if "use_ema" in differing:  # Then one side lacks the settings that go with it.
        differing = [name for name in differing if name not in AVERAGING[1:]]
    return [_cause(name, formulas, titles.reference, layer) for name in differing]


def _cause(field: str, formulas: Pair[Formula], title: str, layer: str) -> Finding:
    kind = next((kind for kind, owned in _ACCEPTABLE_FIELDS.items() if field in owned), field)
    values = formulas.map(lambda formula: getattr(formula, field))
    words = "{optimizer}'s {setting} is {values}"
    fix = "Set {setting} to {values.reference}."
    exact = "Use torch_impl.optimizers.{optimizer}, which has Keras's formula and defaults."
    if kind == "optimizer_epsilon" and len({each.epsilon_style for each in formulas}) > 1:
        places = EPSILON_PLACES[formulas.reference.kind]
        values = formulas.map(lambda f: f"{f.epsilon:g}, added {places[f.epsilon_style]},")
        words = "{optimizer}'s epsilon is {values}"
        fix = exact
    elif field == "momentum_style":
        values = values.map({"keras": "inside", "torch": "outside"}.get)
        words = "{optimizer}'s momentum has the rate {values}, which shows once the rate changes"
        fix = exact
    elif field == "momentum_decay":
        words = "{optimizer}'s momentum warms up with a momentum_decay of {values}"
        fix = f"Keras's is fixed at 1, so give torch.optim.NAdam momentum_decay=1. {exact}"
    elif field in ("weight_decay", "decoupled"):
        kind = "weight_decay"
        values = formulas.map(_decay)
        words = "weight decay is {values}"
        fix = (
            "Decay the same tensors by the same amount. Those in Keras's exclude_from_weight_decay "
            "need a parameter group with weight_decay=0. AdamW's default is 0.004 in Keras and "
            "0.01 in PyTorch."
        )
        if any(each.weight_decay and not each.decoupled for each in formulas):
            fix = (
                "Keras's weight_decay is decoupled, as in torch.optim.AdamW; PyTorch's other "
                f"optimizers add it to the gradient, like an L2 penalty of half its size. {exact}"
            )
    elif field == "clip":
        kind = "clipping"
        values = formulas.map(_clip)
        words = "gradient clipping is {values}"
        fix = "Keras's clipnorm clips each tensor; clip_grad_norm_ is Keras's global_clipnorm."
        if not formulas.candidate.clip:
            fix += " It must come between backward() and step()."
    elif field == "gradient_accumulation_steps":
        words = "{setting} is {values}"
        fix = (
            "Use the same on both sides: the optimizers in torch_impl.optimizers take it, and a "
            "Trainer's is trainer.accumulate_grad_batches."
        )
    elif field == "trained_biases":
        words = "the LSTM's second bias ({layer}) is trained too, so their sum learns twice as fast"
        fix = (
            "Freeze each bias_hh at zero: lstm.bias_hh_l0.detach().zero_(), then "
            "lstm.bias_hh_l0.requires_grad_(False)."
        )
    return Finding(kind, words, fix, optimizer=title, setting=field, values=values, layer=layer)


def _decay(formula: Formula) -> str:
    how = "decoupled" if formula.decoupled else "added to the gradient"
    return f"{formula.weight_decay:.6g}, {how}," if formula.weight_decay else "off"


def _clip(formula: Formula) -> str:
    if not formula.clip:
        return "off"
    how, limit = formula.clip
    return f"of {_CLIPS.get(how, 'each value')} ({how}) to {limit:g}"


def accumulation_causes(settings: Pair[OptimizerSettings]) -> list[Finding]:
    """Where a `Trainer` on one side accumulates otherwise than an optimizer on the other."""
    by_trainer = [each for each in settings if each.epoch_steps]
    steps = settings.reference.steps_per_update
    if len(by_trainer) != 1 or steps != settings.candidate.steps_per_update:
        return []
    epoch = by_trainer[0].epoch_steps or 0
    exact = "Give gradient_accumulation_steps to an optimizer from torch_impl.optimizers instead"
    found = []
    if epoch % steps:
        words = (
            "a Trainer also updates at each epoch's last batch and Keras does not, and an epoch's "
            "{epoch} batches are no multiple of {steps}"
        )
        fix = f"{exact}, or make them one with train.steps_per_epoch."
        found.append(Finding("accumulation", words, fix, epoch=epoch, steps=steps))
    if all(each.options.get("use_ema") for each in settings):
        words = "Keras averages the weights at each batch, and under a Trainer only updates do"
        found.append(Finding("accumulation", words, f"{exact}."))
    return found


def sparse_cause(tensors: list[str]) -> Finding:
    return Finding(
        "sparse_updates",
        "the sparse gradient of {layers} is squared for each occurrence of a token "
        "by Keras, and summed first by the other side",
        "Use nn.Embedding(sparse=True) with an optimizer from torch_impl.optimizers, or accept it "
        "with parity.accept=[sparse_updates].",
        layers=[split_name(name)[0] for name in tensors],
    )
