"""Each private name of PyTorch does what twinrun needs, and only `compat.py` uses any."""

import ast
import importlib
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import rpc
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from torch_impl import compat

PACKAGE = Path(compat.__file__).parent
OTHER_FILES = sorted(file for file in PACKAGE.rglob("*.py") if file.name != "compat.py")


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", vars(compat.foreach))
def test_a_foreach_operation_equals_the_tensors_own(name):
    plain = name.rstrip("_")
    count = 0 if plain.endswith(("sqrt", "abs")) else 2 if name.startswith(("addc", "lerp")) else 1
    operands = [torch.tensor([2.0, 16.0])] * count
    tensor = torch.tensor([4.0, 9.0])
    expected = getattr(tensor.clone(), name if plain == "copy" else plain)(*operands)
    result = getattr(compat.foreach, name)([tensor], *([each] for each in operands))
    torch.testing.assert_close(tensor if name.endswith("_") else result[0], expected)


def test_fused_adam_has_no_bias_correction_at_a_huge_step_count():
    weight, momentum, velocity = torch.zeros(3, 1)
    settings = {"lr": 1.0, "beta1": 0.5, "beta2": 0.96, "weight_decay": 0.0, "eps": 0.0}
    lists = [weight], [torch.ones(1)], [momentum], [velocity], [], [torch.tensor(1e30)]
    compat.fused_adam_(*lists, **settings, amsgrad=False, maximize=False)
    assert weight.item() == pytest.approx(-0.5 / 0.2)


def test_a_sparse_gradient_is_read_without_merging_its_rows():
    table = nn.Embedding(4, 1, sparse=True)
    table(torch.tensor([2, 2])).sum().backward()
    assert compat.sparse_indices(table.weight.grad).tolist() == [[2, 2]]
    assert compat.sparse_values(table.weight.grad).tolist() == [[1], [1]]


def test_tensors_are_found_in_nested_containers():
    first, second = torch.eye(2)
    found = compat.tensors_in(first, [2, {"key": second}])
    assert [id(each) for each in found] == [id(first), id(second)]


def test_a_mode_sees_no_grad_and_nothing_while_it_is_disabled():
    with Calls() as calls:
        with compat.disable_torch_function():
            torch.ones(1).exp()
        with torch.no_grad():
            pass
    assert set(calls.names) == {compat.SET_GRAD_ENABLED}


def test_the_operators_of_both_passes_are_observed():
    names = []
    value = torch.ones((), requires_grad=True)
    with compat.observed_operators(lambda operator, *_: names.append(str(operator))):
        value.sin().backward()
    assert {"aten.sin.default", "aten.cos.default"} <= set(names)


def test_step_pre_hooks_are_seen():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert not compat.has_step_pre_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    assert compat.has_step_pre_hooks(optimizer)


def test_gradient_hooks_are_the_live_ones():
    parameter = nn.Parameter(torch.ones(1))
    assert compat.gradient_hooks(parameter) == [{}, {}]
    parameter.register_hook(torch.neg)
    parameter.register_post_accumulate_grad_hook(pytest.fail)
    before, after = compat.gradient_hooks(parameter)
    assert (*before.values(), *after.values()) == (torch.neg, pytest.fail)
    before.clear()
    after.clear()
    parameter.sum().backward()
    assert parameter.grad.item() == 1


def test_conv_padding_is_given_axis_by_axis():
    assert compat.conv_padding(nn.Conv2d(1, 1, 3, padding=(1, 2))) == [[1, 1], [2, 2]]
    assert compat.conv_padding(nn.Conv2d(1, 1, (4, 1), padding="same")) == [[1, 2], [0, 0]]


def test_rpc_options_are_limited_to_tcp():
    arguments = compat.tcp_only(rpc.TensorPipeRpcBackendOptions)
    assert arguments == {"_transports": ["uv"], "_channels": ["basic"]}
    assert (
        rpc.TensorPipeRpcBackendOptions(**arguments, num_worker_threads=3).num_worker_threads == 3
    )


def test_batch_norm_takes_any_rank():
    images = torch.rand(2, 3, 4, 4)
    assert torch.equal(compat.AnyRankBatchNorm(3)(images), nn.BatchNorm2d(3)(images))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_recomputed_in_the_given_context(reentrant):
    events = []

    @contextmanager
    def context():
        events.append("context")
        yield

    def block(inputs):
        events.append("block")
        return inputs.sin()

    with compat.on_checkpoint(lambda: context):
        inputs = torch.ones(1, requires_grad=True)
        outputs = checkpoint.checkpoint(block, inputs, use_reentrant=reentrant)
    outputs.backward()
    assert events == ["block", "context", "block"]


@pytest.mark.parametrize(
    "path",
    [
        *(f"_foreach_{name}" for name in vars(compat.foreach)),
        "_fused_adam_",
        "utils._pytree.tree_leaves",
        "_C.DisableTorchFunction",
        "_C._set_grad_enabled",
    ],
)
def test_a_missing_name_fails_the_import(path, monkeypatch):
    owner, _, name = f"torch.{path}".rpartition(".")
    monkeypatch.delattr(attrgetter(owner)(sys.modules[__name__]), name)
    with pytest.raises(ImportError, match=f"private `{path}`, which PyTorch 2"):
        runpy.run_path(compat.__file__)


@pytest.mark.parametrize(("name", "other"), [("_indices", "_values"), ("_values", "_indices")])
def test_a_missing_name_of_a_tensor_fails_the_import(name, other, monkeypatch):
    monkeypatch.setattr(torch, "Tensor", type("Tensor", (), {other: None}))
    with pytest.raises(ImportError, match=f"`{name}`"):
        runpy.run_path(compat.__file__)


@pytest.mark.parametrize(
    ("function", "owner", "name"),
    [
        (compat.gradient_hooks, object(), "_backward_hooks"),
        (compat.gradient_hooks, SimpleNamespace(_backward_hooks={}), "_post_accumulate_grad_hooks"),
        (compat.conv_padding, object(), "_reversed_padding_repeated_twice"),
        (compat.tcp_only, lambda _channels: None, "_transports"),
        (compat.tcp_only, lambda _transports: None, "_channels"),
    ],
)
def test_a_missing_attribute_fails_when_it_is_read_or_passed(function, owner, name):
    with pytest.raises(ImportError, match=f"`{name}`.*Install the version of PyTorch"):
        function(owner)


def test_a_missing_name_fails_when_it_is_replaced_or_overridden(monkeypatch):
    monkeypatch.delattr(checkpoint, "_checkpoint_impl")
    with pytest.raises(ImportError, match="_checkpoint_impl"), compat.on_checkpoint(dict):
        pass
    for base in compat.AnyRankBatchNorm.__mro__[1:]:
        if "_check_input_dim" in vars(base):
            monkeypatch.delattr(base, "_check_input_dim")
    with pytest.raises(ImportError, match="_check_input_dim"):
        compat.AnyRankBatchNorm(3)


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def foreign_private_names(source):
    """The private names that the source uses and does not define for itself."""
    found = set()
    defined = set()
    nodes = list(ast.walk(ast.parse(source)))
    formatted = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        match node:
            case (
                ast.ClassDef(name=name)
                | ast.FunctionDef(name=name)
                | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                defined.add(name)
    for node in (node for node in nodes if node not in formatted):
        match node:
            case ast.Attribute(ast.Name("self"), name) | ast.Constant(str(name)) if name in defined:
                pass
            case (
                ast.Attribute(attr=path)
                | ast.keyword(arg=str(path))
                | ast.Constant(str(path))
                | ast.alias(name=path)
                | ast.ImportFrom(module=str(path))
            ):
                found.update(filter(is_private, path.split(".")))
    return found - {"_reverse"}  # The end of a public name: `weight_ih_l0_reverse`.


@pytest.mark.parametrize(
    "source",
    [
        "torch._fused_adam_()",
        "self._modules",
        "tensor._backward_hooks = None",
        "from torch.utils._pytree import tree_leaves",
        "from torch import _C",
        "from horovod.torch.mpi_ops import _basics",
        "trainer._accelerator_connector",
        "Options(_channels=[])",
        "getattr(module, '_parameters')",
    ],
)
def test_the_scan_finds_a_private_name(source):
    assert foreign_private_names(source)


@pytest.mark.parametrize("file", OTHER_FILES, ids=lambda file: str(file.relative_to(PACKAGE)))
def test_no_other_file_uses_or_overrides_a_private_name(file):
    assert not foreign_private_names(file.read_text())
    name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for value in vars(importlib.import_module(name)).values():
        if isinstance(value, type) and value.__module__ == name:
            bases = [b for b in value.__mro__ if b.__module__.startswith(("torch.", "lightning."))]
            inherited = {each for base in bases for each in vars(base)}
            # Python and autograd add these two themselves.
            overridden = (inherited & set(vars(value))) - {"_abc_impl", "_backward_cls"}
            assert not list(filter(is_private, overridden))


def test_the_public_layers_and_optimizers_import_nothing_of_twinrun():
    code = (
        "import sys, torch_impl.layers, torch_impl.optimizers; sys.exit('twinrun' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, check=True)
