"""A test that uses the `keras_process` fixture runs in a second process, and imports Keras there.

pytest's own process loads PyTorch for other tests, and the two frameworks must not share one.
"""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


def split_the_cpu():
    """Makes two devices for `MirroredStrategy`, which is possible only before TensorFlow starts."""
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(scope="session")
def keras_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(split_the_cpu).result()
        yield process


def pytest_pyfunc_call(pyfuncitem):
    if not (process := pyfuncitem.funcargs.get("keras_process")):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    process.submit(pyfuncitem.obj, *(pyfuncitem.funcargs[name] for name in names)).result()
    return True
