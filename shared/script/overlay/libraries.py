"""Redirects the libraries that write from C and that scripts of both frameworks use."""

from collections.abc import Callable
from typing import Any

from twinrun.shared.script.overlay.redirection import Overlay, local


def redirect(overlay: Overlay) -> None:
    """Imports none of them: each is redirected if the script loads it."""

    def hdf5_file(
        real: Callable[..., None], file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        mappers: dict[str, Any] = {"r": overlay.reading, "w": overlay.writing}
        real(file, local(mappers.get(mode, overlay.updating))(name), mode, *args, **kwargs)

    def h5py(module: Any) -> None:
        overlay.replace(module.File, "__init__", hdf5_file)
        overlay.redirect(module, "is_hdf5", fname=overlay.reading)

    def safetensors(module: Any) -> None:
        overlay.redirect(module, "serialize_file", filename=overlay.writing)
        overlay.redirect(module, "safe_open", filename=overlay.reading)

    def safetensors_for_framework(module: Any) -> None:
        overlay.redirect(module, "save_file", filename=overlay.writing)
        overlay.redirect(module, "load_file", filename=overlay.reading)

    def opencv(module: Any) -> None:
        overlay.redirect(module, "imwrite", filename=overlay.writing)
        overlay.redirect(module, "imread", filename=overlay.reading)

    overlay.on_import("h5py", h5py)
    overlay.on_import("cv2", opencv)
    overlay.on_import("safetensors", safetensors)
    for framework in ("numpy", "torch", "tensorflow"):
        overlay.on_import(f"safetensors.{framework}", safetensors_for_framework)
