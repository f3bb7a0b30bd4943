"""Keras's recurrent layers, for masks and settings that PyTorch's own do not have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from torch_impl.keras_compat.layers import same_padding

Activation = Callable[[Tensor], Tensor]
States = list[Tensor]


def linear(x: Tensor) -> Tensor:
    return x


def keras2_hard_sigmoid(x: Tensor) -> Tensor:
    """Steeper than PyTorch's and Keras 3's."""
    return (0.2 * x + 0.5).clamp(0, 1)


def run_steps(
    step: Callable[[Tensor, States], States],
    x: Tensor,
    states: States,
    mask: Tensor | None,
    zero_masked: bool,
) -> tuple[Tensor, States]:
    """Runs a cell along axis 1. A masked step keeps the state, and repeats the last output."""
    outputs = []
    output = torch.zeros_like(states[0])
    for time in range(x.shape[1]):
        new = step(x[:, time], states)
        if mask is None:
            output, states = new[0], new
        else:
            keep = mask[:, time].view(-1, *[1] * (output.ndim - 1))
            output = torch.where(keep, new[0], 0 if zero_masked else output)
            states = [torch.where(keep, a, b) for a, b in zip(new, states, strict=True)]
        outputs.append(output)
    return torch.stack(outputs, 1), states


class Recurrent(nn.RNNBase):
    """What Keras's options add to one batch-first layer. A mask may hide any of the steps.

    Each dropout keeps one mask for the whole sequence. With other activations or with dropout
    the steps run one by one, and otherwise in PyTorch's kernel.
    """

    drops_as_keras = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        bidirectional: bool = False,
        activation: Activation = torch.tanh,
        recurrent_activation: Activation = torch.sigmoid,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        reset_after: bool = True,
        zero_masked: bool = False,
    ) -> None:
        options: Any = {"bias": bias, "batch_first": True, "bidirectional": bidirectional}
        super().__init__(input_size, hidden_size, **options)  # type: ignore[arg-type]
        self.activation = activation
        self.recurrent_activation = recurrent_activation
        self.input_dropout = input_dropout
        self.recurrent_dropout = recurrent_dropout
        self.reset_after = reset_after
        self.zero_masked = zero_masked

    def forward(self, x: Tensor, hx: Any = None, mask: Tensor | None = None) -> Any:
        usual = (self.activation, self.recurrent_activation) == (torch.tanh, torch.sigmoid)
        drops = self.training and (self.input_dropout or self.recurrent_dropout)
        if drops or not (usual and self.reset_after):
            return self._stepwise(x, hx, mask)
        return super().forward(x, hx) if mask is None else self._packed(x, hx, mask)

    def cell(self, inputs: Tensor, states: States, weight: Tensor, bias: Any, keep: Any) -> States:
        """The next states, from the input's share of the gates. `keep` drops the last output."""
        raise NotImplementedError

    def _packed(self, x: Tensor, hx: Any, mask: Tensor) -> Any:
        """Moves each sequence's visible steps to its front, and the outputs back."""
        rows = torch.arange(len(x), device=x.device)[:, None]
        lengths = mask.sum(1)
        visible = x[rows, (~mask).int().argsort(dim=1, stable=True)]
        packed = pack_padded_sequence(visible, lengths.clamp(min=1).cpu(), True, False)
        outputs, states = super().forward(packed, hx)
        outputs, _ = pad_packed_sequence(outputs, batch_first=True)
        seen = mask.cumsum(1)
        shown = mask if self.zero_masked else seen > 0
        outputs = outputs[rows, (seen - 1).clamp(min=0)] * shown[..., None]
        ran = (lengths > 0)[:, None]
        if isinstance(states, Tensor):
            return outputs, torch.where(ran, states, 0 if hx is None else hx)
        pairs = zip(states, hx or (0, 0), strict=True)
        return outputs, tuple(torch.where(ran, new, old) for new, old in pairs)

    def _stepwise(self, x: Tensor, hx: Any, mask: Tensor | None) -> Any:
        count = 2 if self.mode == "LSTM" else 1
        zeros = x.new_zeros(len(self.all_weights), len(x), self.hidden_size)
        initial = [zeros] * count if hx is None else [hx] if count == 1 else hx
        outputs, ends = self._direction(0, x, [each[0] for each in initial], mask)
        states = [each[None] for each in ends]
        if self.bidirectional:
            flipped = None if mask is None else mask.flip(1)
            back, ends = self._direction(1, x.flip(1), [each[1] for each in initial], flipped)
            outputs = torch.cat([outputs, back.flip(1)], -1)
            states = [torch.cat([a, b[None]]) for a, b in zip(states, ends, strict=True)]
        return outputs, tuple(states) if count == 2 else states[0]

    def _direction(
        self, index: int, x: Tensor, states: States, mask: Tensor | None
    ) -> tuple[Tensor, States]:
        weight_ih, weight_hh, *biases = self.all_weights[index]
        bias_ih, bias_hh = biases or (None, None)
        gates = len(weight_ih) // self.hidden_size
        # With recurrent dropout, Keras draws both masks anew for each gate.
        draws = gates if self.recurrent_dropout else 1
        keep = self._masks(self.input_dropout, x[:, :1], draws)
        inputs = gate_inputs(x, weight_ih, bias_ih, keep)
        keep = self._masks(self.recurrent_dropout, states[0], draws)

        def step(inputs: Tensor, states: States) -> States:
            return self.cell(inputs, states, weight_hh, bias_hh, keep)

        return run_steps(step, inputs, states, mask, self.zero_masked)

    def _masks(self, rate: float, like: Tensor, count: int) -> list[Tensor]:
        drawn = count if self.training and rate else 0
        return [torch.native_dropout(torch.ones_like(like), rate, True)[0] for _ in range(drawn)]


def gate_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, keep: Sequence[Tensor]) -> Tensor:
    """`F.linear`, with no dropout mask, one for all the gates, or one for each."""
    if not keep:
        return F.linear(x, weight, bias)
    pairs = zip(keep, weight.chunk(len(keep)), strict=True)
    joined = torch.cat([F.linear(x * mask, rows) for mask, rows in pairs], -1)
    return joined if bias is None else joined + bias


class LSTM(Recurrent, nn.LSTM):  # type: ignore[misc]
    def cell(self, inputs: Tensor, states: States, weight: Tensor, bias: Any, keep: Any) -> States:
        i, f, g, o = (inputs + gate_inputs(states[0], weight, bias, keep)).chunk(4, -1)
        gate = self.recurrent_activation
        carry = gate(f) * states[1] + gate(i) * self.activation(g)
        return [gate(o) * self.activation(carry), carry]


class GRU(Recurrent, nn.GRU):  # type: ignore[misc]
    def cell(self, inputs: Tensor, states: States, weight: Tensor, bias: Any, keep: Any) -> States:
        (last,) = states
        x_r, x_z, x_n = inputs.chunk(3, -1)
        h_r, h_z, h_n = gate_inputs(last, weight, bias, keep).chunk(3, -1)
        reset = self.recurrent_activation(x_r + h_r)
        update = self.recurrent_activation(x_z + h_z)
        if self.reset_after:
            h_n = reset * h_n
        else:
            h_n = gate_inputs(reset * last, weight.chunk(3)[2], None, keep[2:])
        return [update * last + (1 - update) * self.activation(x_n + h_n)]


class SimpleRNN(Recurrent, nn.RNN):  # type: ignore[misc]
    def cell(self, inputs: Tensor, states: States, weight: Tensor, bias: Any, keep: Any) -> States:
        return [self.activation(inputs + gate_inputs(states[0], weight, bias, keep))]


class ConvLSTM(nn.Module):
    """An LSTM whose gates are convolutions, on N, T, C and one to three further axes."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        dilation: tuple[int, ...],
        padding: str = "valid",
        bias: bool = True,
        activation: Activation = torch.tanh,
        recurrent_activation: Activation = torch.sigmoid,
    ) -> None:
        super().__init__()
        conv: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel_size) - 1]
        self.input = conv(in_channels, 4 * out_channels, kernel_size, stride, 0, dilation, 1, bias)
        self.recurrent = conv(out_channels, 4 * out_channels, kernel_size, 1, "same", bias=False)
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel_size, dilation, strict=True)]
        self.padding = padding
        self.activation = activation
        self.recurrent_activation = recurrent_activation

    def forward(self, x: Tensor, hx: Any = None, mask: Tensor | None = None) -> Any:
        if self.padding == "same":
            x = F.pad(x, same_padding(x[:, 0], self.spans, self.input.stride))
        sizes = zip(x.shape[3:], self.spans, self.input.stride, strict=True)
        shape = [(length - span) // step + 1 for length, span, step in sizes]
        zeros = x.new_zeros(len(x), self.recurrent.in_channels, *shape)
        return run_steps(self._step, x, list(hx or (zeros, zeros)), mask, False)

    def _step(self, x: Tensor, states: States) -> States:
        i, f, g, o = (self.input(x) + self.recurrent(states[0])).chunk(4, 1)
        gate = self.recurrent_activation
        carry = gate(f) * states[1] + gate(i) * self.activation(g)
        return [gate(o) * self.activation(carry), carry]
