"""The PyTorch side of `twinrun convert`: writes the state dict, and proves it in fresh modules."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from torch_impl.build import build_model
from torch_impl.first_call import choose_call, first_call
from torch_impl.input_pipeline import tensors
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.observer import TorchObserver
from torch_impl.inspect.pairing import trace_paired
from torch_impl.objective import Objective
from torch_impl.updater import Updater
from twinrun.shared.config.schema import Precision
from twinrun.shared.conversion.passes import (
    RECORD,
    KerasPasses,
    KerasRecord,
    in_precision,
    inference_info,
)
from twinrun.shared.conversion.proof import NAMES, Comparison
from twinrun.shared.conversion.result import STATE_DICT, Proof
from twinrun.shared.conversion.state import Placement, find_placement
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.factories import first_use, inputs_hint
from twinrun.shared.model.pairing import require_paired, sharing_difference
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.stages import settings
from twinrun.shared.records import load_record
from twinrun.shared.train.replica import ReplicaSpec

_CPU = torch.device("cpu")


def convert(spec: ReplicaSpec, folder: Path) -> Proof:
    """Reads Keras's record in `folder`, and leaves the state dict there whatever the verdict."""
    keras = load_record(KerasRecord, folder / RECORD)
    port = _Port(in_precision(spec, "float32"), keras.passes["float32"])
    if port.shares_otherwise:
        settings.compare_sharing(port.comparison.sides, port.comparison.evidence)
        return Proof(verdict="fail", divergence=port.comparison.divergence([]))
    placement = port.take(keras)
    if placement and port.pairs_otherwise():  # Only now does it compute what Keras does.
        placement = port.take(keras)
    torch.save(port.state_dict(), folder / STATE_DICT)
    proof = Proof(
        verdict="pass",
        placed={name: f"the {each.role} of {each.layer}" for name, each in placement.items()},
        left_as_built=[name for name in port.unnamed if name not in placement],
    )
    hints = list(_hints(keras, port, placement))
    why_no_float64 = keras.why_no_float64
    comparisons = []
    precisions: tuple[Precision, ...] = ("float64", "float32")
    for precision in (each for each in precisions if each in keras.passes):
        try:
            port = _Port(in_precision(spec, precision), keras.passes[precision], folder)
            with port.predicting():
                port.comparison.run()
        except Float64UnavailableError as error:
            why_no_float64 = str(error)
            continue
        if port.comparison.differs:
            return replace(proof, verdict="fail", divergence=port.comparison.divergence(hints))
        comparisons.append(port.comparison)
    finest = comparisons[0]
    warnings = list(finest.warnings())
    if why_no_float64:
        warnings.append(f"Only float32 was compared, so small faults can pass. {why_no_float64}")
    reason = " ".join(finest.doubts()) or None
    return replace(
        proof,
        verdict="inconclusive" if reason else "pass",
        reason=reason,
        agreements=[each.agreement() for each in comparisons],
        links=list(finest.links()),
        warnings=warnings,
    )


class _Port:
    """A module from the user's factory, in evaluation mode and paired with the Keras model."""

    def __init__(
        self, spec: ReplicaSpec, keras: KerasPasses, load_from: Path | None = None
    ) -> None:
        self._spec = spec = replace(spec, guide=keras.info.description)
        # A module that loads has another seed, so that nothing outside the file is drawn alike.
        seed = spec.config.seed + bool(load_from)
        self.model = model = build_model(replace(spec, config=replace(spec.config, seed=seed)))
        self.dtypes = {n: t.dtype for n, t in model.state_dict().items() if isinstance(t, Tensor)}
        """Those that the module has by itself."""
        if load_from:
            _load(model, load_from / STATE_DICT)
        self._hooked = HookedModel(model.to(_CPU, torch.get_default_dtype()))
        model.eval()
        try:
            self._trace_and_pair()
        except InputError:
            frozen = [
                p for p in model.parameters() if p.is_floating_point() and not p.requires_grad
            ]
            if not frozen:
                raise
            for parameter in frozen:  # Outside a known layer, a frozen one has no neutral name.
                parameter.requires_grad_()
            self._trace_and_pair()
        self._keras = keras
        self._attach()

    def pairs_otherwise(self) -> bool:
        """Pairs the layers again, and says whether that made other choices."""
        before = self._traced.description.choices
        self._trace_and_pair()
        self._attach()
        return self._traced.description.choices != before

    def _attach(self) -> None:
        hooked = self._hooked
        traced = self._traced
        objective = Objective(hooked, traced, lambda *_: torch.zeros(()), _CPU)
        # An observer wants an optimizer, and an optimizer wants a parameter.
        idle = torch.optim.Optimizer([nn.Parameter(torch.zeros(()))], {"lr": 0.0})
        self._observer = TorchObserver(objective, Updater(idle, {}))
        info = inference_info(traced.description, traced.operations, hooked.half.found)
        self.comparison = Comparison(self._spec, self._keras, self._observer, info)
        named = {tensor for weight in traced.weights.values() for tensor in weight.tensors}
        self.unnamed = {
            name: tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor not in named
        }
        """The floating tensors of its state dict that are in no paired layer."""

    def predicting(self) -> AbstractContextManager[None]:
        config = self._spec.config
        hint = inputs_hint(self._spec.probe().inputs, config.data)
        return first_use("The PyTorch model's prediction", config.precision, hint)

    def take(self, keras: KerasRecord) -> Placement:
        """Sets Keras's weights, and whatever of its other state the predictions bear out."""

        def assign(values: Tensors) -> None:
            for name, value in values.items():
                self.unnamed[name].detach().copy_(
                    torch.as_tensor(value).view_as(self.unnamed[name])
                )

        def differences(values: Tensors) -> int:
            assign(values)
            return self.comparison.differences()

        self._observer.set_weights(dict(keras.passes["float32"].own.weights))
        built = {name: tensor.detach().numpy().copy() for name, tensor in self.unnamed.items()}
        with self.predicting():
            placement = find_placement(keras.state, built, differences)
        assign(built | {name: source.value for name, source in placement.items()})
        return placement

    def state_dict(self) -> dict[str, Tensor]:
        state = self.model.state_dict()  # Changed in place, to keep its `_metadata`.
        for name in state.keys() & self.dtypes.keys():
            state[name] = state[name].to(self.dtypes[name])
        return state

    def _trace_and_pair(self) -> None:
        spec = self._spec
        assert spec.guide
        sample = tensors(spec.probe(), _CPU)
        with self._hooked.half.watch_autocast():
            choose_call(spec, self._hooked, sample)
            with first_call(spec, self._hooked, sample):
                self._traced = trace_paired(self._hooked, sample, spec.config.model, spec.guide)
        models = dict(zip(NAMES, (spec.guide, self._traced.description), strict=True))
        self.shares_otherwise = bool(sharing_difference(models))
        if not self.shares_otherwise:
            require_paired(models)


def _load(model: nn.Module, file: Path) -> None:
    try:
        model.load_state_dict(torch.load(file, weights_only=True))
    except Exception as error:
        raise InputError(
            f"A fresh module from model.torch cannot load the state dict of another: {error}\n"
            "Make all its parameters and buffers in its constructor."
        ) from error


def _hints(keras: KerasRecord, port: _Port, placement: Placement) -> Iterator[Finding]:
    """What the conversion could not carry over."""
    if narrow := {each for each in port.dtypes.values() if each in (torch.float16, torch.bfloat16)}:
        words = "the module stores weights in {dtypes}, which rounds Keras's"
        fix = "Convert for a float32 module, and cast it after loading."
        yield Finding("precision", words, fix, dtypes=sorted(map(str, narrow)))
    placed = {f"{each.layer}/{each.role}" for each in placement.values()}
    placed |= {f"{each.layer}/variance" for each in placement.values() if "std" in each.role}
    if unplaced := [name for name in keras.state if name not in placed]:
        words = "Keras's {names:verbatim} found no buffer in the module's state dict"
        fix = "Give it one of that size with register_buffer, and use it as Keras does."
        yield Finding("state", words, fix, names=unplaced)
