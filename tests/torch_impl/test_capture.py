"""The parts of `capture=true` that no built-in setting reaches. The rest is in tests/runners."""

import copy
import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from torch_impl import optimizers
from torch_impl.capture.recording import Recording


@pytest.mark.parametrize("name", sorted(set(optimizers.__all__) - {"Nadam"}))
def test_a_formula_takes_its_rate_and_step_number_as_tensors(name):
    torch.manual_seed(0)
    plain = nn.Linear(3, 2, dtype=torch.float64)
    fed = copy.deepcopy(plain)
    first, second = (
        getattr(optimizers, name)(each.parameters(), weight_decay=0.1) for each in (plain, fed)
    )
    for step in range(1, 6):
        for one, other in zip(plain.parameters(), fed.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        number, rate = torch.tensor([step, 0.1 / step], dtype=torch.float64)
        first.param_groups[0]["lr"] = 0.1 / step
        first.step()
        second.param_groups[0]["lr"] = rate
        recording = Recording(torch.device("cpu"))
        with patch.object(second, "count_update", return_value=number):
            recording.run(second.step, {})
        assert recording.obstacle is None
    torch.testing.assert_close(fed.state_dict(), plain.state_dict(), rtol=1e-13, atol=0)


def test_a_tensor_on_the_host_rules_a_graph_out():
    device = torch.device("meta")
    inputs = torch.ones(3, device=device)
    on_host = torch.ones(3)
    for function, rules_out in [
        (lambda: inputs * 2, False),
        (lambda: inputs * torch.rand(()), True),
        (lambda: inputs * on_host.to(device), True),
    ]:
        recording = Recording(device)
        recording.run(function, {})
        assert ("on the host" in str(recording.obstacle)) == rules_out


def test_a_sparse_gradient_rules_a_graph_out():
    table = nn.Embedding(4, 2, sparse=True)
    tokens = torch.tensor([1, 1])
    recording = Recording(torch.device("cpu"))
    recording.run(lambda: table(tokens).sum().backward(), {})
    assert "sparse" in recording.obstacle


def test_a_view_by_storage_repeats_as_cudnns_recurrent_layers_make_it():
    weights = torch.ones(1000)
    first, second = (Recording(torch.device("cpu")) for _ in range(2))
    for recording in (first, second):
        recording.run(lambda: torch.empty(0).set_(weights.untyped_storage()) * 2, {})
    assert (second.obstacle, second.difference(first)) == (None, None)


def test_no_tensor_can_get_the_address_of_one_that_a_recording_has_read():
    held = [torch.ones(1)]
    storage = weakref.ref(held[0].untyped_storage())
    recording = Recording(torch.device("cpu"))
    recording.run(lambda: held.append(held.pop() * 2), {})
    assert storage() is not None
    del recording
    assert storage() is None
