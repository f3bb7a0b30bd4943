"""The difference between two optimizer formulas, in words."""

from collections.abc import Callable

from twinrun.shared.parity.formulas import Formula
from twinrun.shared.parity.measures import Cause, split_name
from twinrun.shared.parity.sides import Sides

ACCEPTABLE_FIELDS = {
    "optimizer_epsilon": ("epsilon", "epsilon_style"),
    "optimizer_decay_rates": ("beta_1", "beta_2", "rho"),
    "sgd_momentum": ("momentum_style",),
    "lstm_bias": ("copies",),
}
_TITLES = {"adam": "Adam", "adadelta": "Adadelta", "rmsprop": "RMSprop", "sgd": "SGD"}
_EPSILON_PLACES = {
    "adam": {"keras": "before the bias correction", "torch": "after the bias correction"},
    "rmsprop": {"keras": "inside the root", "torch": "outside the root"},
}
_CLIPS = {"clipnorm": "each tensor's norm", "global_clipnorm": "the global norm of all tensors"}


def formula_causes(sides: Sides, theirs: Formula, ours: Formula, layer: str) -> list[Cause]:
    if theirs.kind != ours.kind:
        words = (
            f"the optimizer is {sides.both(*(_TITLES.get(f.kind, f.kind) for f in (theirs, ours)))}"
        )
        return [Cause("optimizer", words, "Use the same optimizer.")]
    differing = theirs.differences(ours)
    return list(dict.fromkeys(_cause(sides, name, theirs, ours, layer) for name in differing))


def _cause(sides: Sides, field: str, theirs: Formula, ours: Formula, layer: str) -> Cause:
    title = _TITLES.get(theirs.kind, theirs.kind)
    exact = f"Use torch_impl.optimizers.{title}, which has Keras's formula and defaults."
    kind = next((kind for kind, owned in ACCEPTABLE_FIELDS.items() if field in owned), field)

    def both(describe: Callable[[Formula], object]) -> str:
        return sides.both(describe(theirs), describe(ours))

    if kind == "optimizer_epsilon" and theirs.epsilon_style != ours.epsilon_style:
        places = _EPSILON_PLACES[theirs.kind]
        text = both(lambda f: f"{f.epsilon:g}, added {places[f.epsilon_style]},")
        return Cause(kind, f"{title}'s epsilon is {text}", exact)
    if field == "momentum_style":
        text = both(lambda f: "inside" if f.momentum_style == "keras" else "outside")
        words = f"{title}'s momentum has the rate {text}, which shows once the rate changes"
        return Cause(kind, words, exact)
    if field in ("weight_decay", "decoupled"):
        return Cause(
            "weight_decay",
            f"weight decay is {both(_decay)}",
            "Keras's weight_decay is decoupled, as in torch.optim.AdamW; PyTorch's other "
            f"optimizers add it to the gradient, like an L2 penalty of half its size. {exact}",
        )
    if field == "clip":
        fix = "Keras's clipnorm clips each tensor; clip_grad_norm_ is Keras's global_clipnorm."
        return Cause("clipping", f"gradient clipping is {both(_clip)}", fix)
    if field == "gradient_accumulation_steps":
        words = f"{field} is {both(lambda f: f.gradient_accumulation_steps)}"
        return Cause(kind, words, "Take it out, and give train.backward_passes for both sides.")
    if field == "copies":
        return Cause(
            kind,
            f"the LSTM's second bias ({layer}) is trained too, so their sum learns twice as fast",
            "Freeze each bias_hh at zero: lstm.bias_hh_l0.detach().zero_(), then "
            "lstm.bias_hh_l0.requires_grad_(False).",
        )
    words = f"{title}'s {field} is {both(lambda f: getattr(f, field))}"
    return Cause(kind, words, f"Set {field} to {getattr(theirs, field)}.")


def _decay(formula: Formula) -> str:
    how = "decoupled" if formula.decoupled else "added to the gradient"
    return f"{formula.weight_decay:.6g}, {how}," if formula.weight_decay else "off"


def _clip(formula: Formula) -> str:
    if not formula.clip:
        return "off"
    how, limit = formula.clip
    return f"of {_CLIPS.get(how, 'each value')} ({how}) to {limit:g}"


def sparse_cause(tensors: list[str]) -> Cause:
    layers = ", ".join(split_name(name)[0] for name in tensors)
    return Cause(
        "sparse_updates",
        f"the sparse gradient of {layers} is squared for each occurrence of a token "
        "by Keras's fit, and summed first by the other side",
        "Use nn.Embedding(sparse=True) with an optimizer from torch_impl.optimizers, or accept it "
        "with parity.accept=[sparse_updates].",
    )
