"""Each private name in `tf_impl/compat` works as twinrun expects, and is used only there."""

import ast
import importlib
import re
import sys
from unittest.mock import patch

import numpy as np
import pytest

from tests.support import ROOT
from twinrun.shared.errors import RunError

in_keras = pytest.mark.usefixtures("keras_process")


def modules():
    return importlib.import_module("keras"), importlib.import_module("tf_impl.compat")


def built(keras, optimizer):
    """Builds the optimizer on a kernel and a bias, and returns the two."""
    variables = [keras.Variable(np.ones(size), name=n) for size, n in ((2, "kernel"), (3, "bias"))]
    optimizer.build(variables)
    return variables


@in_keras
def test_layers_look_up_dropout_and_policies_in_these_modules():
    keras, compat = modules()
    with patch.object(compat.backend_random, "dropout", lambda x, *_, **__: x + 1):
        assert keras.layers.Dropout(0.5)(np.ones((1, 2)), training=True).numpy().tolist() == [
            [2, 2]
        ]
    with patch.object(compat.dtype_policies, "get", lambda _: keras.DTypePolicy("float64")):
        assert keras.layers.Dense(1, dtype="float16").dtype == "float64"


@in_keras
def test_sublayers_and_their_calls():
    keras, compat = modules()
    dense = keras.layers.Dense(1)
    inner = keras.layers.TimeDistributed(dense)
    outer = keras.layers.TimeDistributed(inner)
    assert compat.sublayers(outer, recursive=False) == [inner]
    assert compat.sublayers(outer, recursive=True) == [inner, dense]
    assert not compat.inbound_nodes(dense)
    output = dense(keras.Input([2]))
    assert compat.inbound_nodes(dense)[0].outputs[0] is output
    assert output.name.rpartition("_")[2].isdigit()


@in_keras
def test_masks_and_logits_on_tensors():
    keras, compat = modules()
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert compat.mask_of(embedded).numpy().tolist() == [[True, False]]
    logits = keras.ops.array([[0.0, 64.0]], "bfloat16")
    assert compat.mask_of(logits) is None
    outputs = compat.cast_with_logits(keras.activations.softmax(logits), "float32")
    assert outputs.dtype == "float32"
    # From the probabilities alone, Keras would clip this loss at 16.1.
    assert float(keras.losses.sparse_categorical_crossentropy(np.array([0]), outputs)[0]) == 64


@in_keras
def test_the_compiled_loss_and_its_function():
    keras, compat = modules()
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    loss = keras.losses.Huber(delta=2.0)
    model.compile("sgd", loss, loss_weights=[0.5])
    assert compat.compiled_loss(model) == (loss, [0.5])
    assert isinstance(loss, compat.LossFunctionWrapper)
    assert compat.wrapped_function(loss) == (keras.losses.huber, {"delta": 2.0})
    assert compat.compiled_loss(keras.Sequential()) == (None, None)


@in_keras
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("SGD", {}, {}),
        ("SGD", {"momentum": 0.9}, {"momentum": "momentum"}),
        ("AdamW", {}, {"momentum": "momentum", "velocity": "velocity"}),
        (
            "Adam",
            {"amsgrad": True},
            {"momentum": "momentum", "velocity": "velocity", "max_velocity": "velocity_hat"},
        ),
        ("RMSprop", {}, {"velocity": "velocity"}),
        (
            "RMSprop",
            {"momentum": 0.9, "centered": True},
            {name: name for name in ("momentum", "velocity", "average_gradient")},
        ),
        (
            "Adadelta",
            {},
            {"accumulated_grad": "accumulated_grad", "accumulated_delta": "accumulated_delta_var"},
        ),
    ],
)
def test_the_slots_are_all_of_an_optimizers_state(name, options, expected):
    keras, compat = modules()
    optimizer = getattr(keras.optimizers, name)(**options)
    _, bias = built(keras, optimizer)
    found = {slot: variable.name for slot, variable in compat.slots(optimizer, bias).items()}
    assert found == {slot: f"bias_{suffix}" for slot, suffix in expected.items()}
    assert len(optimizer.variables) == 2 + 2 * len(expected)


@in_keras
def test_the_step_counter_and_the_rate():
    keras, compat = modules()
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.SGD(schedule, gradient_accumulation_steps=2)
    variables = built(keras, optimizer)
    optimizer.apply([keras.ops.ones_like(each) for each in variables])
    assert int(compat.step_counter(optimizer).numpy()) == 1
    assert int(optimizer.iterations) == 0
    assert compat.rate_source(optimizer) is schedule


@in_keras
@pytest.mark.parametrize("by", ["var_list", "var_names", None])
def test_exclusions_from_weight_decay_are_copied(by):
    keras, compat = modules()
    source = keras.optimizers.AdamW()
    variables = built(keras, keras.optimizers.SGD())
    if by:
        source.exclude_from_weight_decay(**{by: [variables[1] if by == "var_list" else "bias"]})
    target = keras.optimizers.AdamW()
    compat.copy_decay_exclusions(source, target)
    target.build(variables)
    assert [compat.decays(target, each) for each in variables] == [True, not by]


@in_keras
def test_mirrored_copies_and_the_optimizers_allreduce():
    import tensorflow as tf

    keras, compat = modules()
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def update(optimizer, kernel):
        optimizer.apply_gradients([(tf.ones(2, kernel.dtype), kernel)])

    for summed in (True, False):
        with strategy.scope():
            optimizer = keras.optimizers.SGD(0.25)
            kernel, _ = built(keras, optimizer)
        if not summed:
            compat.disable_gradient_allreduce(optimizer)
        strategy.run(update, (optimizer, kernel))
        copies = [each.numpy()[0] for each in compat.device_copies(kernel)]
        assert copies == [0.5 if summed else 0.75] * 2
    plain = keras.Variable(np.ones(1))
    assert [id(each) for each in compat.device_copies(plain)] == [id(plain.value)]


@in_keras
@pytest.mark.parametrize(
    "name",
    [
        *("_momentums", "_velocities", "_velocity_hats", "_iterations", "_learning_rate"),
        *("_get_variable_index", "_use_weight_decay", "_all_reduce_sum_gradients"),
    ],
)
def test_a_missing_attribute_of_an_optimizer_is_named(name):
    keras, compat = modules()
    hidden = set()

    class Renamed(keras.optimizers.Adam):
        def __getattribute__(self, attribute):
            if attribute in hidden:
                raise AttributeError(attribute)
            return super().__getattribute__(attribute)

    optimizer = Renamed(amsgrad=True)
    kernel, _ = built(keras, optimizer)
    hidden.add(name)
    with pytest.raises(RunError, match=f"`{name}`, which Keras {keras.__version__}"):
        compat.slots(optimizer, kernel)
        compat.step_counter(optimizer)
        compat.rate_source(optimizer)
        compat.decays(optimizer, kernel)
        compat.disable_gradient_allreduce(optimizer)


@in_keras
def test_a_name_that_keras_no_longer_sets_is_named():
    keras, compat = modules()
    with (
        patch.object(keras.activations, "sigmoid", lambda x: x),
        pytest.raises(RunError, match="_keras_logits"),
    ):
        compat.cast_with_logits(keras.ops.zeros(1), "float32")
    with (
        patch.object(keras.Optimizer, "exclude_from_weight_decay", lambda _: None),
        pytest.raises(RunError, match="_exclude_from_weight_decay"),
    ):
        compat.copy_decay_exclusions(keras.optimizers.SGD(), keras.optimizers.SGD())
    with patch.dict(sys.modules), pytest.raises(RunError, match=r"keras\.src\.dtype_policies"):
        del sys.modules["keras.src.dtype_policies"], sys.modules["tf_impl.compat.keras3"]
        importlib.import_module("tf_impl.compat.keras3")


def private_names(source):
    """Private modules, and names with a leading underscore that the file does not itself define."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = re.findall(r"keras\.src|tensorflow\.python|tf\.python", source)
    formatted = [part for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values]
    for node in (node for node in nodes if node not in formatted):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.AnnAssign(ast.Name(name)):
                defined.add(name)
            case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.alias(name):
                used += re.findall(r"^_[a-z]\w*$", name)
    return set(used) - defined


def test_no_other_file_uses_a_private_name():
    found = {
        str(file.relative_to(ROOT / "tf_impl")): names
        for file in (ROOT / "tf_impl").rglob("*.py")
        if (names := private_names(file.read_text()))
    }
    assert found["compat/common.py"] >= {"_iterations", "_keras_logits"}
    assert "keras.src" in found["compat/keras3.py"]
    assert not [name for name in found if not name.startswith("compat/")]


def public_names(file):
    names = set()
    for node in ast.parse((ROOT / "tf_impl" / "compat" / file).read_text()).body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
    return {name for name in names if not name.startswith("_")}


def test_both_keras_versions_define_the_same_names():
    mirrored_only = {"disable_gradient_allreduce"}
    assert public_names("keras2.py") == public_names("keras3.py") - mirrored_only
