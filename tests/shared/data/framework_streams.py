"""Reads one framework's tensors and data sets. It is a script, so that one import serves all."""

import itertools
import sys

import numpy as np
import pytest

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.data.loaded.seeding import seed_everything
from twinrun.shared.errors import InputError

X = np.arange(48, dtype=np.float32).reshape(12, 4)
Y = np.arange(12) % 3
W = np.arange(12) / 4


def loaded(x, y=None, sample_weight=None, **others):
    arguments = {"x": x, "y": y, "sample_weight": sample_weight, **others}
    return as_dataset(arguments, DataConfig(load="load.py:data"))


def assert_reads_as(stream, *arrays):
    assert loaded(stream).sha256 == loaded(*arrays).sha256, stream


def assert_refused(stream, message):
    with pytest.raises(InputError, match=message):
        loaded(stream)


def check_tf():
    import keras
    import tensorflow as tf
    from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights

    drawn = tf.random.uniform([3]).numpy()
    tf.random.set_seed(0)
    np.testing.assert_array_equal(drawn, tf.random.uniform([3]))

    for tensor in (tf.constant, tf.Variable, tf.sparse.from_dense, tf.RaggedTensor.from_tensor):
        assert_reads_as(tensor(X), X)
    assert_reads_as(tf.cast(X, tf.bfloat16), X)
    assert_refused(tf.ragged.constant([[1], [2, 3]]), "ragged")

    slices = tf.data.Dataset.from_tensor_slices
    for parts in ((X,), (X, Y), (X, X), ((X, Y), X, W), ({"b": X, "a": Y}, {"q": Y, "p": W})):
        samples = slices(parts)
        assert_reads_as(samples, *parts)
        assert_reads_as(samples.batch(5).filter(lambda *_: True), *parts)
        assert_reads_as(samples.batch(4, drop_remainder=True).prefetch(1), *parts)
        assert_reads_as(samples.batch(4).unbatch(), *parts)
    assert_reads_as(slices(X).batch(5), X)
    assert_reads_as(tf.data.Dataset.zip(slices(X), slices(X)), X, X)

    def generated(*shape):
        spec = tf.TensorSpec(shape)
        return tf.data.Dataset.from_generator(lambda: X.reshape(3, 4, 4), output_signature=spec)

    assert_reads_as(generated(None, 4), X)
    assert_refused(generated(4, 4), "may be samples or batches")
    assert_refused(slices(X).repeat().batch(2), "repeats for ever")
    assert_refused(slices(X).repeat(10**10), "too large")
    assert_refused(
        slices(X).batch(12).map(lambda x: tf.tile(x, [10**4, 1])).repeat().filter(lambda _: True),
        "has not ended",
    )
    assert_refused(slices(["a", "b"]), "holds text")

    class Batches(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            rows = slice(5 * index, 5 * index + 5)
            return [X[rows], W[rows]], Y[rows]

    assert_reads_as(Batches(), [X, W], Y)
    assert len(loaded([X[:2], W[:2]], Y[:2], validation_data=Batches()).eval) == 12
    Batches.num_batches = None
    assert_refused(Batches(), "repeats for ever")

    class_weight = {0: 0.25, "2": 3}
    for y in (Y, Y[:, None], Y + 0.5, Y > 0, np.eye(3)[Y], 1 - np.eye(3)[Y], Y - 1):
        train = loaded(X, y, class_weight=class_weight).train
        expected = class_weight_to_sample_weights(train.targets, class_weight)
        np.testing.assert_array_equal(train.weights, expected)


def check_torch():
    import torch
    from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

    assert torch.initial_seed() == 0
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    for tensor in (x, x.bfloat16(), x.to_sparse()):
        assert_reads_as(tensor, X)
    assert_reads_as(TensorDataset(x, y), X, Y)
    assert_reads_as(DataLoader(TensorDataset(x, y), batch_size=5), X, Y)

    class Pairs(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return (x[index % 12], y[index % 12]), {"y": int(Y[index])}, index / 4 if index else 0

    assert_reads_as(Pairs(), [X, Y], {"y": Y}, W)
    assert_reads_as(DataLoader(Pairs(), batch_size=6, sampler=range(12)), [X, Y], {"y": Y}, W)

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    assert_reads_as(Rows(), X, Y)
    assert_reads_as(DataLoader(Rows(), batch_size=5), X, Y)
    Rows.__iter__ = lambda _: itertools.repeat(torch.zeros(10**5, 1))
    assert_refused(DataLoader(Rows(), batch_size=None), "has not ended")


if __name__ == "__main__":
    seed_everything(0)
    {"tf": check_tf, "torch": check_torch}[sys.argv[1]]()
