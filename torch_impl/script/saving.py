"""Sends what PyTorch writes from C++ to the overlay's shadow, and reads it back from there.

Lightning, fsspec and the TensorBoard writers use Python's files, which the overlay covers itself.
"""

from collections.abc import Callable
from typing import Any

import torch

from twinrun.shared.script.overlay import libraries
from twinrun.shared.script.overlay.redirection import Mapper, Overlay, local


def redirect(overlay: Overlay) -> None:
    """Call this inside `overlay.active()`, before the script starts."""
    reading = overlay.reading
    writing = overlay.writing
    # A module, a function or method in it, and the parameter that takes a path.
    table: list[tuple[str, str, str, Mapper]] = [
        ("torch", "save", "f", writing),
        ("torch", "load", "f", reading),
        ("torch.serialization", "save", "f", writing),
        ("torch.serialization", "load", "f", reading),
        ("torch.jit", "load", "f", reading),
        ("torch.jit", "RecursiveScriptModule.save", "f", writing),
        ("torch.jit", "ScriptModule.save", "f", writing),
        ("torch.jit", "ScriptFunction.save", "filename", writing),
        ("torch.export", "save", "f", writing),
        ("torch.export", "load", "f", reading),
        ("torch.onnx", "export", "f", writing),
        ("torch.package", "PackageExporter.__init__", "f", writing),
        ("torch.package", "PackageImporter.__init__", "file_or_buffer", reading),
        ("torch.autograd.profiler", "profile.export_chrome_trace", "path", writing),
        ("torchvision.io", "write_file", "filename", writing),
        ("torchvision.io", "read_file", "path", reading),
        ("torchvision.io.image", "write_file", "filename", writing),
        ("torchvision.io.image", "read_file", "path", reading),
    ]
    for row in table:
        _redirect_on_import(overlay, *row)

    def from_file(real: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        shared = args[0] if args else kwargs.get("shared")
        return real(local(overlay.updating if shared else reading)(filename), *args, **kwargs)

    overlay.replace(torch, "from_file", from_file)
    libraries.redirect(overlay)


def _redirect_on_import(
    overlay: Overlay, module: str, function: str, parameter: str, mapper: Mapper
) -> None:
    def apply(loaded: Any) -> None:
        class_name, _, name = function.rpartition(".")
        owner = getattr(loaded, class_name) if class_name else loaded
        if hasattr(owner, name):  # What a release has dropped cannot write.
            overlay.redirect(owner, name, **{parameter: mapper})

    overlay.on_import(module, apply)
