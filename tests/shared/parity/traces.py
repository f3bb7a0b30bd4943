"""Traces of a small NumPy network, for testing the comparator without a framework.

The network is dense, BatchNorm, an activation and dense, with a cross-entropy and Adam or SGD.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import log_softmax, softmax

from twinrun.shared.config.loading import load
from twinrun.shared.model.description import STATISTICS, Description, Flow, Layer, Output
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.parity.comparator import compare
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages.statistics import bessel_terms
from twinrun.shared.parity.tolerances import Rounding, perturbed
from twinrun.shared.parity.trace import BackwardPass, ForwardPass, Probes, Trace, TraceStep, Update
from twinrun.shared.parity.tracing.probing import amplified
from twinrun.shared.parity.verdict import judge

STEPS = 3
RUN_LENGTH = 2000
SHAPES = {
    "dense_1": {"kernel": (4, 40), "bias": (40,)},
    "batch_norm_1": dict.fromkeys(("gamma", "beta", *STATISTICS), (40,)),
    "dense_2": {"kernel": (40, 3), "bias": (3,)},
}
ROUNDING = Rounding.of("float64")


def initial_weights(seed=0, scale=0.2):
    random = np.random.default_rng(seed)
    return {
        f"{layer}/{role}": random.normal(0, scale, shape)
        if role == "kernel"
        else np.full(shape, float(role in ("gamma", "moving_variance")))
        for layer, shapes in SHAPES.items()
        for role, shape in shapes.items()
    }


def batch_of(step):
    random = np.random.default_rng(step)
    return {"inputs": random.normal(size=(12, 4)), "targets": np.arange(12) % 3}


def cross_entropy(logits, targets):
    return -log_softmax(logits, axis=1)[np.arange(len(targets)), targets].mean()


def unchanged(value):
    return value


@dataclass
class Network:
    """One side. Each field is a way in which a port can differ."""

    weights: dict = field(default_factory=initial_weights)
    batch: Callable = batch_of
    activation: str = "relu"
    cap: float = np.inf
    """A limit on the activation that the description does not show."""
    epsilon: float = 1e-3
    momentum: float = 0.9
    variance: str = "biased"
    evaluation: Callable = unchanged
    loss: Callable = cross_entropy
    gradients: Callable = unchanged
    optimizer: str = "adam"
    follows: str = "keras"
    options: dict = field(default_factory=dict)
    undeclared: dict = field(default_factory=dict)
    """Options that the optimizer uses in place of those it declares."""
    rates: np.ndarray = field(default_factory=lambda: np.full(RUN_LENGTH, 0.01))
    info: dict = field(default_factory=dict)
    described: dict = field(default_factory=dict)

    def model_info(self):
        norm = {"epsilon": self.epsilon, "momentum": self.momentum, "variance": self.variance}
        inputs = Flow(), Flow(("dense_1",)), Flow(("batch_norm_1",), (self.activation,))
        layers = [
            Layer(
                name=name,
                own_name=f"my_{name[:-2]}{name[-1]}",
                kind=name[:-2],
                shapes=shapes,
                settings=norm if "norm" in name else {},
                input=flow,
            )
            for (name, shapes), flow in zip(SHAPES.items(), inputs, strict=True)
        ]
        output = Flow(("dense_2",))
        model = Description(
            layers=layers,
            dropouts=[],
            output=output,
            output_shape=(3,),
            outputs=[Output(name="output", flow=output, shape=(3,))],
        )
        recipe = Recipe(sources={"optimizer": "factory", "loss": "factory"}, follows_plan=False)
        info = ModelInfo(description=replace(model, **self.described), recipe=recipe, untrained=[])
        return replace(info, **self.info)

    def run(self, weights, batch):
        """A pass's values, with the loss and the new statistics, and its gradients."""
        inputs = batch["inputs"]
        hidden = inputs @ weights["dense_1/kernel"] + weights["dense_1/bias"]
        deviation = np.sqrt(hidden.var(axis=0) + self.epsilon)
        normal = (hidden - hidden.mean(axis=0)) / deviation
        scaled = normal * weights["batch_norm_1/gamma"] + weights["batch_norm_1/beta"]
        cap = {"relu6": 6}.get(self.activation, self.cap)
        active = np.tanh(scaled) if self.activation == "tanh" else np.clip(scaled, 0, cap)
        logits = active @ weights["dense_2/kernel"] + weights["dense_2/bias"]
        values = {"output": logits, "evaluation": self.evaluation(logits)}
        ends = (inputs, hidden), (hidden, scaled), (active, logits)
        for layer, (given, made) in zip(SHAPES, ends, strict=True):
            values |= {f"{layer}/input": given.ravel(), f"{layer}/output": made.ravel()}
        values["loss"] = np.array(self.loss(logits, batch["targets"]))
        seen = hidden.mean(axis=0), hidden.var(axis=0, ddof=int(self.variance == "unbiased"))
        for role, new in zip(STATISTICS, seen, strict=True):
            old = weights[f"batch_norm_1/{role}"]
            values[f"batch_norm_1/{role}"] = self.momentum * old + (1 - self.momentum) * new

        by_logits = (softmax(logits, axis=1) - np.eye(3)[batch["targets"]]) / len(logits)
        by_scaled = by_logits @ weights["dense_2/kernel"].T * (active > 0)
        by_normal = by_scaled * weights["batch_norm_1/gamma"]
        by_hidden = by_normal - by_normal.mean(axis=0) - normal * (by_normal * normal).mean(axis=0)
        by_hidden /= deviation
        return values, {
            "dense_1/kernel": inputs.T @ by_hidden,
            "dense_1/bias": by_hidden.sum(axis=0),
            "batch_norm_1/gamma": (by_scaled * normal).sum(axis=0),
            "batch_norm_1/beta": by_scaled.sum(axis=0),
            "dense_2/kernel": active.T @ by_logits,
            "dense_2/bias": by_logits.sum(axis=0),
        }

    def passes(self, weights, batch):
        values, gradients = self.run(weights, batch)
        moved = self.run(perturbed(weights, ROUNDING.perturbation), batch)
        noise = ROUNDING.noise(values, moved[0])
        forward = ForwardPass(values=values, loss=float(values["loss"]), noise=noise)
        noise = ROUNDING.noise(gradients, moved[1])
        return forward, BackwardPass(gradients=self.gradients(gradients), noise=noise)

    def settings(self, step):
        usual = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
        options = (usual if self.optimizer == "adam" else {"momentum": 0.9}) | self.options
        lr = float(self.rates[step - 1])
        return OptimizerSettings(
            kind=self.optimizer, follows=self.follows, lr=lr, decoupled=True, options=options
        )

    def update(self, step, name, gradient, state):
        """Returns the change in a weight, and changes `state` in place."""
        settings = self.settings(step)
        options = settings.options | self.undeclared
        mean = state.get(f"{name}/momentum", 0)
        if self.optimizer == "sgd":
            state[f"{name}/momentum"] = options["momentum"] * mean - settings.lr * gradient
            return state[f"{name}/momentum"]
        first, second = options["beta_1"], options["beta_2"]
        mean = first * mean + (1 - first) * gradient
        square = second * state.get(f"{name}/velocity", 0) + (1 - second) * gradient**2
        state |= {f"{name}/momentum": mean, f"{name}/velocity": square}
        root = np.sqrt(1 - second**step)
        epsilon = options["epsilon"] * (root if self.follows == "torch" else 1)
        return -settings.lr * root / (1 - first**step) * mean / (np.sqrt(square) + epsilon)

    def trace(self, reference=None):
        """Given the `reference`'s trace, each step takes its weights and gradients from there."""
        info = self.model_info()
        weights = self.weights
        state = {}
        steps = []
        for number in range(1, STEPS + 1):
            followed = reference and reference.steps[number - 1]
            before = followed.before if followed else weights
            batch = self.batch(number)
            forward, backward = self.passes(before, batch)
            weights = {name: forward.values[name] for name in before if name.endswith(STATISTICS)}
            for name, gradient in (followed.backward if followed else backward).gradients.items():
                weights[name] = before[name] + self.update(number, name, gradient, state)
            step = TraceStep(
                number=number,
                batch=batch,
                before=before,
                forward=forward,
                backward=backward,
                global_loss=forward.loss,
                optimizer=dict.fromkeys(backward.gradients, self.settings(number)),
                update=Update(weights, dict(state)),
                bessel_terms=bessel_terms(info.description, forward, 1.0, 12),
            )
            steps.append(step)
        first = steps[0]
        large, _ = self.passes(amplified(info.description, first.before), first.batch)
        fitted = 6.0 * np.eye(3)[first.batch["targets"]]
        fitted_loss = self.loss(fitted, first.batch["targets"])
        return Trace(
            framework="torch" if reference else "tf",
            info=info,
            initial_weights=self.weights,
            steps=steps,
            schedule={"rates": self.rates[None]},
            run_length=RUN_LENGTH,
            probes=Probes(
                amplified=large, outputs={"fitted output": fitted}, fitted_loss=fitted_loss
            ),
        )


def traces_of(reference=None, **differences):
    """The traces of a network, and of a port with these differences."""
    reference = reference or Network()
    trace = reference.trace()
    return Pair(trace, replace(reference, **differences).trace(trace))


def verdict_on(traces, *keys):
    config = load(["model.tf=keras.py:build", "model.torch=port.py:build", *keys])
    evidence, _ = compare(*traces, config)
    return judge(Sides(Pair("tf", "torch"), traces.map(lambda t: t.info), config), [evidence])


def check(*keys, reference=None, **differences):
    return verdict_on(traces_of(reference, **differences), *keys)


def with_steps(traces, **changes):
    """The traces, with these fields changed in each of the candidate's steps."""
    steps = [replace(step, **changes) for step in traces.candidate.steps]
    return Pair(traces.reference, replace(traces.candidate, steps=steps))


def failure(verdict):
    """The first stage that differs, and the kinds of all the causes."""
    assert verdict.verdict == "fail", verdict.reason
    return verdict.divergence.stage, *(cause.kind for cause in verdict.divergence.causes)
