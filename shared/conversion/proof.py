"""Compares a loaded PyTorch module's passes with Keras's, by the forward stage of a check."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, Protocol

import numpy as np
from scipy.special import expit, log_softmax, softmax

from twinrun.shared.conversion.passes import Batches, KerasPasses, Trial
from twinrun.shared.conversion.result import Agreement
from twinrun.shared.model.description import Output, Tensors
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.parity.causes.dropout import evaluation_causes
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding, Wording
from twinrun.shared.parity.measures import Measure, distance
from twinrun.shared.parity.observer import CanFollowReference, Observer
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import probes
from twinrun.shared.parity.stages.forward import Forward, epsilon_differences
from twinrun.shared.parity.trace import BackwardPass, ForwardPass, Probes, Trace, TraceStep, Update
from twinrun.shared.parity.verdict import Divergence, judge
from twinrun.shared.train.replica import ReplicaSpec

NAMES = Pair("tf", "torch")
_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": partial(softmax, axis=-1),
    "log_softmax": partial(log_softmax, axis=-1),
    "sigmoid": expit,
}
_MARGIN = 10
"""Predictions say something only if they vary by this many tolerances."""


class PortObserver(Observer, CanFollowReference, Protocol):
    """An observer of a PyTorch module in evaluation mode."""


class Comparison:
    """One PyTorch module against the Keras model, in one precision."""

    def __init__(
        self, spec: ReplicaSpec, keras: KerasPasses, observer: PortObserver, info: ModelInfo
    ) -> None:
        self._keras = keras
        self._observer = observer
        self._batches = Batches.of(spec, info.description)
        self.sides = Sides(NAMES, Pair(keras.info, info), spec.config)
        self.evidence = Evidence(())
        self._links: dict[str, str] = {}
        """By output, what Keras applies last and the port leaves out."""

    def differences(self) -> int:
        """How many layers and outputs differ, with the module's tensors as they are now."""
        seen = self._observer.observe(self._batches.traced, gradients=False)
        forward = self._forward(self._keras.own, self._linked(self._keras.own, seen.tensors))
        return sum(each.differs for each in forward.measures)

    def run(self) -> None:
        """Fills `evidence`. The probes come last, since they change the module's weights."""
        keras = self._keras
        if self._outputs_differ():
            return
        own = self._compare(keras.own)
        if self.differs:
            return
        if keras.calibrated:
            self._observer.set_weights(dict(keras.calibrated.weights))
            self._compare(keras.calibrated, "probe")
            if self.differs:
                return
        if keras.amplified:
            self._observer.set_weights(dict(keras.amplified.weights))
            with np.errstate(all="ignore"):
                seen = self._observer.observe(self._batches.traced, gradients=False)
                large = self._linked(keras.amplified, seen.tensors)
            traces = Pair(
                _trace(keras.info, keras.own.forward, keras.amplified.forward),
                _trace(self.sides.infos.candidate, own, large),
            )
            probes.compare(self._linked_sides(), self.evidence, traces)

    @property
    def differs(self) -> bool:
        return any(each.differs for each in self.evidence.measures)

    def divergence(self, hints: list[Finding]) -> Divergence | None:
        """`hints` are further causes, for a difference that no setting of a layer explains."""
        for stage, causes in self.evidence.causes.items():
            if not causes or {each.kind for each in causes} & {"unknown", "scale"}:
                self.evidence.causes[stage] = hints + causes
        return judge(self.sides, [self.evidence]).divergence

    def agreement(self) -> Agreement:
        outputs = (each for each in self.evidence.measures if each.stage == "evaluation")
        worst = max(outputs, key=lambda each: each.ratio)
        return Agreement(
            precision=self.sides.config.precision,
            samples=len(self._batches.predicted.examples.arrays[0]),
            difference=worst.difference,
            tolerance=worst.tolerance,
        )

    def doubts(self) -> Iterator[str]:
        """Why agreement proves nothing."""
        if self.sides.reference.dropout_in_evaluation:
            yield "The Keras model keeps dropout on in evaluation, so its predictions are random."
            return
        trials = [each for each in (self._keras.own, self._keras.calibrated) if each]
        for output in self.sides.reference.outputs:
            flaws = [self._flaw(output, trial) for trial in trials]
            if all(flaws):
                yield (
                    f"Keras's {self._title(output)} {flaws[0]}, so a wrong port could agree with "
                    "it. Check that model.tf has its trained weights, and give inputs like those "
                    "that it was trained on, with data.path or data.load."
                )

    def links(self) -> Iterator[str]:
        for name, link in self._links.items():
            title = self._title(self.sides.reference.output_named(name))
            yield f"Keras's {title} ends in a {link} that the module leaves out: apply it yourself."

    def warnings(self) -> Iterator[str]:
        if self._keras.calibrated:
            yield (
                "The Keras model's BatchNorm statistics are as initialized, so it looks untrained. "
                "The models were also compared with the statistics of the inputs."
            )
            for output in self.sides.reference.outputs:
                if flaw := self._flaw(output, self._keras.own):
                    yield f"With its own statistics, Keras's {self._title(output)} {flaw}."
        for cause in map(Wording(self.sides).cause, epsilon_differences(self.sides).values()):
            yield f"{cause.words}, which made no measurable difference here. {cause.fix}"
        for side, info in self.sides.each():
            yield from (f"The proof widened {each} in {side}." for each in info.low_precision)

    def _title(self, output: Output) -> str:
        return f"output {output.own_name}" if len(self.sides.reference.outputs) > 1 else "output"

    def _outputs_differ(self) -> bool:
        counts = self.sides.models.map(lambda model: len(model.outputs))
        if counts.reference == counts.candidate == len(self.sides.outputs):
            return False
        words = "the number of outputs is {counts}"
        cause = Finding("outputs", words, "Return the same tensors on both sides.", counts=counts)
        return self.evidence.add(
            [Measure(1, "settings", "model", "outputs", 1, 0, 1)], [cause].copy
        )

    def _compare(self, trial: Trial, stage: Literal["probe"] | None = None) -> ForwardPass:
        """Adds to `evidence`, under any other `stage`, and returns the port's pass."""
        found = self._linked(trial, self._batches.values(self._observer))
        if any(each.differs for each in self._forward(trial, found).measures):
            followed = self._observer.observe_from(self._batches.traced, trial.forward.values)
            found = replace(found, from_reference=self._with_links(followed.tensors))
        evidence = Evidence(())
        forward = self._forward(trial, found)
        forward.compare_evaluation(evidence, downstream=forward.compare(evidence, bad_batch=False))
        if random := evaluation_causes(self.sides):  # Then no other cause can be told apart.
            evidence.causes = dict.fromkeys(evidence.causes, random)
        for each in evidence.causes:
            self.evidence.causes.setdefault(stage or each, evidence.causes[each])
        self.evidence.measures += [replace(m, stage=stage or m.stage) for m in evidence.measures]
        return found

    def _forward(self, trial: Trial, found: ForwardPass) -> Forward:
        return Forward(self._linked_sides(), _step(trial.forward), Pair(trial.forward, found))

    def _linked(self, trial: Trial, values: Tensors) -> ForwardPass:
        """The port's pass, with any last function that it leaves out, as found in `own`."""
        if trial is self._keras.own:
            links = {name: self._missing_link(name, values[name]) for name in self.sides.outputs}
            self._links = {name: link for name, link in links.items() if link}
        return ForwardPass(values=self._with_links(values))

    def _missing_link(self, output: str, actual: np.ndarray) -> str | None:
        keras, port = (model.output_named(output).flow for model in self.sides.models)
        link = next((each for each in _LINKS if keras.ends_in(each)), None)
        expected = self._keras.own.forward.values[output]
        if not link or port.ends_in(link) or actual.size != expected.size:
            return None
        # A port may have written the function out in a way that tracing cannot name.
        closer = distance(expected, self._apply(link, output, actual)) <= distance(expected, actual)
        return link if closer else None

    def _with_links(self, values: Tensors) -> Tensors:
        linked = dict(values)
        for name, link in self._links.items():
            for key in {name, name.replace("output", "evaluation")} & values.keys():
                linked[key] = self._apply(link, name, values[key])
        return linked

    def _apply(self, link: str, output: str, values: np.ndarray) -> np.ndarray:
        classes = (1, *self.sides.reference.output_named(output).shape)[-1]
        return _LINKS[link](values.reshape(-1, classes)).reshape(values.shape)

    def _linked_sides(self) -> Sides:
        def linked(output: Output) -> Output:
            flow = output.flow
            link = self._links.get(output.name)
            if link == "softmax" and flow.ends_in("log_softmax"):
                flow = replace(flow, operations=flow.operations[:-1])
            return replace(output, flow=flow.then(link))

        keras, port = self.sides.infos
        model = replace(port.description, outputs=list(map(linked, port.description.outputs)))
        return replace(self.sides, infos=Pair(keras, replace(port, description=model)))

    def _flaw(self, output: Output, trial: Trial) -> str:
        name = output.name.replace("output", "evaluation")
        values = trial.forward.values[name]
        tolerance = self.sides.rounding.tolerance(trial.forward.noise[name], np.abs(values).max())
        margin = _MARGIN * tolerance
        if margin > np.abs(values).max() > 0:
            return "does not repeat itself, or is too sensitive to rounding"
        if np.ptp(values, axis=0).max() <= margin:
            return "is the same for every input"
        limits = {"softmax": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 1)}
        for low, high in (ends for name, ends in limits.items() if output.flow.ends_in(name)):
            if np.minimum(values - low, high - values).max() <= margin:
                return "is saturated for every input"
        return ""


def _step(forward: ForwardPass) -> TraceStep:
    """The stages of a check take a training step. This one has nothing but its forward pass."""
    return TraceStep(
        number=1,
        batch={},
        before={},
        forward=forward,
        backward=BackwardPass(gradients={}),
        global_loss=0.0,
        optimizer={},
        update=Update({}, {}),
    )


def _trace(info: ModelInfo, forward: ForwardPass, amplified: ForwardPass) -> Trace:
    return Trace(
        framework="",
        info=info,
        initial_weights={},
        steps=[_step(forward)],
        schedule={},
        run_length=1,
        probes=Probes(amplified=amplified, outputs={}, fitted_loss=None),
    )
