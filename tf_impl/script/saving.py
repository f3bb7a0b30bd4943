"""Sends what TensorFlow writes from C++ to the overlay's shadow, and reads it back from there.

Both versions of Keras save through Python's files, h5py, `tf.io.gfile` and TensorFlow's ops. Paths
are mapped at that level, so the names that a script or a `CheckpointManager` keeps stay the user's.
"""

# TensorFlow's paths are strings, and may be URLs.
# ruff: noqa: PTH103, PTH105, PTH107, PTH110, PTH112, PTH114, PTH120, PTH207

import glob
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_impl import compat
from twinrun.shared.script.overlay import libraries
from twinrun.shared.script.overlay.redirection import Mapper, Overlay, local, local_path

Real = Callable[..., Any]


def redirect(overlay: Overlay) -> None:
    """Call this inside `overlay.active()`, before the script starts."""
    _redirect_gfile(overlay)
    _redirect_ops(overlay)
    libraries.redirect(overlay)


def _redirect_gfile(overlay: Overlay) -> None:
    native = compat.native_file_io()
    for name in ("FileExists", "IsDirectory", "Stat", "BufferedInputStream"):
        overlay.redirect(native, name, filename=overlay.reading)

    def writable(real: Real, path: Any, mode: Any) -> Any:
        keep = "a" in os.fsdecode(mode)
        return real(local(partial(overlay.writing, keep=keep))(path), mode)

    def copy(real: Real, source: Any, target: Any, overwrite: bool) -> None:
        target = local(partial(overlay.writing, keep=not overwrite))(target)
        real(local(overlay.reading)(source), target, overwrite)

    overlay.replace(native, "WritableFile", _with_tensorflow_errors(writable))
    overlay.replace(native, "CopyFile", _with_tensorflow_errors(copy))
    overlay.replace(native, "GetMatchingFiles", partial(_matching, overlay))
    # These need the merged view, which Python's functions have.
    in_python: dict[str, Real] = {
        "CreateDir": lambda path: Path(path).mkdir(exist_ok=True),
        "RecursivelyCreateDir": lambda path: os.makedirs(path, exist_ok=True),
        "DeleteFile": os.remove,
        "DeleteRecursively": _delete_recursively,
        "GetChildren": os.listdir,
        "RenameFile": _rename,
    }
    for name, function in in_python.items():
        overlay.replace(native, name, _with_tensorflow_errors(partial(_if_local, function)))


def _if_local(function: Real, real: Real, path: Any, *args: Any) -> Any:
    return function(name, *args) if (name := local_path(path)) else real(path, *args)


def _delete_recursively(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.remove(path)


def _rename(source: str, target: Any, overwrite: bool) -> None:
    if (name := local_path(target)) is None:
        raise OSError(f"Cannot rename {source} to another file system.")
    if not overwrite and os.path.exists(name):
        raise FileExistsError(f"{name} already exists.")
    os.replace(source, name)


def _with_tensorflow_errors(function: Real) -> Real:
    kinds = {
        FileNotFoundError: tf.errors.NotFoundError,
        FileExistsError: tf.errors.AlreadyExistsError,
        PermissionError: tf.errors.PermissionDeniedError,
    }

    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except OSError as error:
            kind = kinds.get(type(error), tf.errors.FailedPreconditionError)
            raise kind(None, None, str(error)) from None

    return call


def _matching(overlay: Overlay, real: Real, pattern: Any) -> list[Any]:
    """TensorFlow's own matches that the script has not deleted, and those that it has written."""
    if not overlay.changed or (text := local_path(pattern)) is None:
        return list(real(pattern))
    merged = {os.path.normpath(path): path for path in glob.glob(text, include_hidden=True)}
    try:
        originals = [os.fsdecode(path) for path in real(pattern)]
    except tf.errors.NotFoundError:
        if not os.path.isdir(os.path.dirname(text)) and not merged:
            raise
        originals = []
    merged |= {os.path.normpath(path): path for path in originals if os.path.lexists(path)}
    return list(merged.values())


def _redirect_ops(overlay: Overlay) -> None:
    write = partial(overlay.writing, parents=True)

    def beside(suffix: str, path: str) -> str:
        """Several files that C++ reads together are where the one at `path + suffix` is."""
        found = overlay.reading(marker := path + suffix)
        return path if found is marker else found.removesuffix(suffix)

    def cache(path: str) -> str:
        """A finished cache is only read."""
        return beside(".index", path) if os.path.exists(path + ".index") else write(path)

    def print_to(stream: Any) -> Any:
        is_file = isinstance(stream, str) and stream.startswith("file://")
        return "file://" + local(overlay.updating)(stream) if is_file else stream

    mappers: dict[str, Mapper] = {
        "write": partial(_map_paths, write, lambda: True),
        "cache": partial(_map_paths, cache, lambda: True),
        "read": partial(_map_paths, overlay.reading, overlay.has_files),
        "read_checkpoint": partial(_map_paths, partial(beside, ".index"), lambda: True),
        "read_dataset": partial(_map_paths, partial(beside, "/snapshot.metadata"), lambda: True),
        "read_model": local(partial(beside, "/saved_model.pb")),
        "print": print_to,
    }
    for module, function, parameter, use in compat.PATH_TAKERS:
        *classes, name = function.split(".")
        home = reduce(compat.private, classes, compat.tensorflow_internal(module))
        for owner in _holders(home, name):
            overlay.map_arguments(owner, name, **{parameter: mappers[use]})

    def matching_files(real: Real, pattern: Any, name: str | None = None) -> Any:
        if not overlay.changed or not tf.executing_eagerly():
            return real(pattern, name)
        patterns = np.ravel(tf.convert_to_tensor(pattern).numpy()).tolist()
        return tf.constant(sorted(tf.io.gfile.glob(patterns)), tf.string)

    for owner in _holders(compat.tensorflow_internal("ops.gen_io_ops"), "matching_files"):
        overlay.replace(owner, "matching_files", matching_files)


def _holders(home: Any, name: str) -> list[Any]:
    """`home`, and the modules that took its function: `tf.io` alone is loaded under many names."""
    function = compat.private(home, name)
    modules = [module for key, module in sys.modules.copy().items() if key.startswith("tensorflow")]
    return list({home, *(module for module in modules if vars(module).get(name) is function)})


def _map_paths(mapper: Mapper, in_graphs: Callable[[], bool], paths: Any) -> Any:
    """Maps a path, a list or a tensor of them. A graph calls back to Python if `in_graphs()`."""
    if compat.is_exporting():  # A SavedModel must not depend on this process.
        return paths
    if isinstance(paths, list | tuple):
        return [_map_paths(mapper, in_graphs, path) for path in paths]
    if not tf.is_tensor(paths) and not isinstance(paths, np.ndarray):
        return local(mapper)(paths)

    def mapped(values: Any) -> Any:
        return np.array(np.frompyfunc(local(mapper), 1, 1)(np.asarray(values, object)), object)

    paths = tf.convert_to_tensor(paths)
    with tf.device("CPU:0"):
        if (known := tf.get_static_value(paths)) is not None:
            return tf.constant(mapped(known), tf.string)
        if not in_graphs():
            return paths
        result = tf.numpy_function(mapped, [paths], tf.string, stateful=False)
    result.set_shape(paths.shape)
    return result
