"""What the dict of a `data.load` function becomes, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.arrays import members, named
from twinrun.shared.data.dataset import Dataset, class_numbers
from twinrun.shared.data.loaded import streams
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.errors import InputError

X = np.arange(24.0).reshape(12, 2)
Y = np.arange(12) % 3
W = np.arange(12) / 4
HOT = np.eye(3)[Y]


def loaded(arguments, **keys):
    return as_dataset(arguments, DataConfig(load="load.py:data", **keys))


def taken(dataset, split):
    return dataset.take(split, np.arange(len(split)), "float64")


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (X.tolist(), X),
        (list(Y), Y),
        (X.astype(object), X),
        (X.astype(">f4"), X),
        (Y.astype(np.uint16), Y),
        (scipy.sparse.csr_matrix(X), X),
        (pd.Series(Y), Y[:, None]),
        (pd.Series(Y, dtype="Int64"), Y[:, None]),
        (pd.Series(Y, dtype="category"), Y[:, None]),
        (pd.DataFrame({"a": W, "b": Y, "c": Y > 0}), np.stack([W, Y, Y > 0], axis=1)),
    ],
)
def test_anything_like_an_array(x, expected):
    dataset = loaded({"x": x}, holdout=1)
    np.testing.assert_array_equal(taken(dataset, dataset.train).inputs, expected[1:], strict=True)


@pytest.mark.parametrize(
    ("y", "keys", "kind", "classes"),
    [
        (Y, {}, "labels", 3),
        (Y[:, None], {}, "labels", 3),
        (Y, {"classes": 5}, "labels", 5),
        (Y - 1, {}, "labels", None),
        (np.stack([Y, Y], axis=1), {}, "labels", None),
        (Y * 1.0, {"task": "classification"}, "labels", 3),
        (HOT, {}, "distribution", 3),
        (HOT.astype(int), {}, "distribution", 3),
        (HOT.astype(bool), {}, "distribution", 3),
        (HOT * 0.7 + 0.1, {}, "distribution", None),
        (np.stack([HOT, HOT], axis=1), {}, "distribution", None),
        (Y > 0, {}, "binary", 2),
        ((Y > 0)[:, None] * 1.0, {}, "binary", 2),
        (1 - HOT.astype(int), {}, "binary", None),
        (Y * 1.0, {}, "values", None),
        (HOT, {"task": "regression"}, "values", None),
    ],
)
def test_targets_are_named_and_left_as_they_are(y, keys, kind, classes):
    dataset = loaded({"x": X, "y": y}, holdout=1, **keys)
    assert (dataset.target_kinds, dataset.classes) == ([kind], classes)
    expected = y[1:].astype(np.int64 if kind == "labels" else np.float64)
    np.testing.assert_array_equal(taken(dataset, dataset.train).targets, expected, strict=True)
    if classes:
        numbers = Y > 0 if kind == "binary" else Y
        np.testing.assert_array_equal(class_numbers(dataset.train.targets), numbers[1:])


def test_validation_data_and_weights_take_the_order_of_the_training_keys():
    validation = ({"a": Y[:2], "b": Y[:4].reshape(2, 2)}, {"p": Y[:2], "q": W[:2]})
    dataset = loaded(
        {
            "x": {"b": X, "a": Y},
            "y": {"q": W, "p": Y},
            "sample_weight": {"p": pd.Series(W), "q": 2 * W},
            "validation_data": (*validation, {"p": W[:2], "q": W[:2]}),
        }
    )
    for split in (dataset.train, dataset.eval):
        inputs, targets, weights = taken(dataset, split)
        assert [*inputs, *targets, *weights] == list("baqpqp")
        assert (inputs["b"].dtype, weights["p"].ndim) == (np.float64, 1)
    assert (dataset.target_kinds, dataset.classes, dataset.notes) == (
        ["values", "labels"],
        None,
        [],
    )


def test_class_weight_leaves_the_evaluation_unweighted():
    dataset = loaded({"x": X, "y": Y, "class_weight": {1: 0.2}})
    assert dataset.class_weighted
    assert dataset.eval.weights is None
    np.testing.assert_array_equal(
        dataset.train.weights, np.where(dataset.train.targets == 1, 0.2, 1)
    )


def test_the_hash_tells_names_nesting_and_weights_apart():
    variants = [{"x": X}, {"x": [X]}, {"x": {"a": X}}, {"x": {"b": X}}, {"x": [X, W]}]
    variants += [{"x": X, "y": W}, {"x": X, "sample_weight": W}, {"x": X, "sample_weight": W + 1}]
    assert len({loaded(each).sha256 for each in variants}) == len(variants)


def endless():
    while True:
        yield np.zeros((100_000, 1), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y), "returned a tuple. Return a dict"),
        ({"y": Y}, "returned no x"),
        ({"x": X, "sample_weights": W}, "Did you mean sample_weight?"),
        ({"x": X, "batch_size": 8}, "train.batch_size"),
        ({"x": X, "validation_split": 0.2}, "data.eval_fraction"),
        ({"x": [[1, 2], [3]]}, "x is ragged"),
        ({"x": np.array([X[0], X[1, :1]], object)}, "x is ragged"),
        ({"x": [X, Y[:5]]}, "x[0] has 12 rows but x[1] has 5"),
        ({"x": list(X), "y": Y}, "numpy.stack"),
        ({"x": X, "sample_weight": W[:5]}, "sample_weight has 5"),
        ({"x": X[:0]}, "x holds no samples"),
        ({"x": {}}, "x holds no arrays"),
        ({"x": X[:1]}, "leaves none to train on"),
        ({"x": {"a": {"b": X}}}, "x['a'] holds a dict"),
        ({"x": {0: X}}, "keys that are not text"),
        ({"x": [X, None]}, "x[1] holds values of type NoneType"),
        ({"x": X, "y": ["cat"] * 12}, "y holds text, such as 'cat'"),
        ({"x": pd.DataFrame({"age": W, "sex": "male"})}, "column 'sex' of x holds text"),
        ({"x": pd.DataFrame({"age": [1, None]})}, "column 'age' of x, row 2 (index 1) is NaN"),
        ({"x": {"a": np.where(Y == 2, np.nan, 1)}}, "x['a'], row 3 (index 2): nan is NaN"),
        ({"x": X, "y": [Y, Y], "sample_weight": [W]}, "sample_weight is a list of 1"),
        ({"x": X, "y": [Y, Y], "sample_weight": X}, "one array for each target"),
        ({"x": X, "y": Y, "sample_weight": W, "class_weight": {0: 2}}, "both class_weight"),
        ({"x": X, "y": [Y, Y], "class_weight": {0: 2}}, "y to be one array"),
        ({"x": X, "y": Y, "class_weight": [1, 2]}, "class_weight is of type list"),
        ({"x": X, "y": Y, "class_weight": {"cat": 2}}, "class_weight has 'cat'"),
        ({"x": X, "y": Y, "class_weight": {0: np.nan}}, "class_weight has 0"),
        ({"x": X, "y": Y, "validation_data": (X,)}, "validation_data's y is absent"),
        ({"x": [X], "validation_data": (X,)}, "x is a list of 1, but validation_data's x is one"),
        ({"x": X, "y": Y, "validation_data": (X, HOT)}, "validation_data's y has (3,)"),
        ({"x": X, "y": Y, "validation_data": (X, W)}, "0.25 does not fit int64"),
        ({"x": iter([X]), "y": Y}, "Have it yield (x, y)"),
        ({"x": iter([])}, "holds no samples"),
        ({"x": iter([X, X[:, :1]])}, "(1,) in element 2"),
        ({"x": iter([(X, Y), (X,)])}, "Element 2 of the data set is nested otherwise"),
        ({"x": iter([(X, Y[:5]), (X[:5], Y)])}, "has 12 rows but"),
        ({"x": iter([(X, X, X, X)])}, "not x, (x, y) or (x, y, sample_weight)"),
        ({"x": zip(X, Y, strict=True)}, "Each element must be a batch"),
        ({"x": endless()}, "has not ended after 2,100,000 samples"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(InputError) as caught:
        loaded(arguments)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("y", "keys", "message"),
    [
        (Y, {"classes": 2}, "out of range"),
        (HOT, {"classes": 4}, "3 classes, not 4"),
        ([Y, Y], {"classes": 3}, "for one target"),
        (W, {"task": "classification"}, "not read as classes"),
    ],
)
def test_keys_that_the_targets_contradict(y, keys, message):
    with pytest.raises(InputError, match=message):
        loaded({"x": X, "y": y}, **keys)


def test_an_endless_stream_stops_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr(streams, "MAX_BYTES", 10**6)
    with pytest.raises(InputError, match="endless, or too large"):
        loaded({"x": endless()})


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data(), st.integers(2, 9), st.integers(1, 4))
def test_every_sample_arrives_whole_from_arrays_and_from_batches(tmp_path_factory, data, n, size):
    shapes = array_shapes(min_dims=0, max_dims=2, max_side=3).map(lambda shape: (n, *shape))
    dtypes = st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8"])
    array = arrays(dtypes, shapes, elements={"allow_nan": False, "allow_infinity": False})
    by_name = st.dictionaries(st.sampled_from("zam"), array, min_size=1)
    nested = array | st.lists(array, min_size=1, max_size=2) | by_name
    x, y = data.draw(nested), data.draw(st.none() | nested)
    whole = loaded({"x": x, "y": y, "sample_weight": np.arange(n)})
    whole.save(folder := tmp_path_factory.mktemp("loaded"))
    dataset = Dataset.open(folder)
    assert sorted([*dataset.train.weights, *dataset.eval.weights]) == list(range(n))
    for split in (dataset.train, dataset.eval):
        for got, source in zip((split.inputs, split.targets), (x, y), strict=True):
            assert list(named(got)) == list(named(source))
            for stored, original in zip(members(got), members(source), strict=True):
                assert (stored.dtype.kind == "f") == (original.dtype.kind == "f")
                np.testing.assert_array_equal(stored, original[split.weights])
    everything = type(whole.train)(x, y, np.arange(n))
    batches = (everything.select(slice(start, start + size)) for start in range(0, n, size))
    assert loaded({"x": (tuple(vars(each).values()) for each in batches)}).sha256 == whole.sha256
