"""A folder of image files for each class."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.reading import by_split, checked_size, visible
from twinrun.shared.data.samples import Part, Rows, Samples, quoted
from twinrun.shared.errors import InputError
from twinrun.shared.files import expanded

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".pbm", ".pgm", ".ppm"}
_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def find(root: Path) -> list[Path]:
    """All files in the class folders, so that all count for the cache key, if any is an image."""
    files = [file for split in _splits(root) for each in _classes(split) for file in _walk(each)]
    return files if any(map(_is_image, files)) else []


def read(files: list[Path], config: DataConfig) -> Samples:
    root = expanded(config.path or "")
    splits = _splits(root)
    notes = []
    if splits != [root] and (unused := [f.name for f in _classes(root) if f not in splits]):
        notes.append(f"These folders are not used: {quoted(unused)}.")
    if others := [file.name for file in files if not _is_image(file)]:
        notes.append(f"These files are not read as images: {quoted(others, limit=3)}.")
    if len(splits) > 1 and not _classes(splits[1]):
        notes.append(f"{splits.pop().name} has no class folders, and is not used.")
    groups = [[f for f in files if _is_image(f) and f.is_relative_to(split)] for split in splits]
    if len(classes := _classes(splits[0])) < 2:
        raise InputError(
            f"{splits[0]} has fewer than two class folders ({quoted(f.name for f in classes)}). "
            "Point data.path at the folder that holds a folder of images for each class."
        )
    labels = [_labels(split, group) for split, group in zip(splits, groups, strict=True)]

    # A flat `data.shape` sets no size; it flattens the images afterwards.
    shape = config.shape if len(config.shape or ()) > 1 else None
    pixels = _decode_all([file for group in groups for file in group], shape, notes)
    arrays = np.split(pixels, [len(groups[0])])
    parts = [Part(replace(y, values=x), y) for x, y in zip(arrays, labels, strict=False)]
    return Samples(parts, "images", notes)


def _splits(root: Path) -> list[Path]:
    """The split folders, or `root`. A `train` folder with only images is a class, not a split."""
    splits = by_split(_classes(root))
    return splits if splits and (len(splits) > 1 or _classes(splits[0])) else [root]


def _classes(split: Path) -> list[Path]:
    return sorted((entry for entry in visible(split) if entry.is_dir()), key=_natural_order)


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in parents:
        raise InputError(f"{folder} links to a folder that contains it. Remove the link.")
    entries = sorted(visible(folder), key=_natural_order)
    return [f for e in entries for f in (_walk(e, (*parents, real)) if e.is_dir() else [e])]


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    """A sort key that puts 2.png before 10.png."""
    pieces = re.split(r"(\d+)", path.name)
    return [int(piece) if piece.isdecimal() else piece for piece in pieces], path.name


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def _labels(split: Path, files: list[Path]) -> Rows:
    names = [file.relative_to(split).parts[0] for file in files]
    if empty := sorted({folder.name for folder in _classes(split)} - set(names)):
        raise InputError(f"{split / empty[0]} holds no images. Fill or remove that class folder.")
    return Rows(np.array(names), str(split), lambda row: str(files[row]))


def _decode_all(files: list[Path], shape: tuple[int, ...] | None, notes: list[str]) -> np.ndarray:
    if shape is not None and (len(shape) not in (2, 3) or (*shape, 1)[2] not in _MODE_OF_CHANNELS):
        raise InputError(
            "For image files, data.shape is [height,width] or [height,width,channels], "
            "with 1, 3 or 4 channels. Correct it, or remove it."
        )
    mode = _MODE_OF_CHANNELS[(*shape, 1)[2]] if shape else None
    images: list[np.ndarray] = []
    resized = 0
    for file in files:
        image = _decode(file, mode)
        height, width = shape[:2] if shape else images[0].shape[:2] if images else image.size[::-1]
        checked_size(file.parent.parent, (len(files), height, width), len(image.getbands()))
        if image.size != (width, height):
            if shape is None:
                raise InputError(
                    f"{file} is {image.height} pixels high and {image.width} wide, but {files[0]} "
                    f"is {height} by {width}. Set data.shape=[height,width,channels] to resize all."
                )
            image = image.resize((width, height), Image.Resampling.BILINEAR)
            resized += 1
        images.append(np.atleast_3d(np.asarray(image)))
    if resized:
        notes.append(f"{resized:,} images were resized, bilinearly, to data.shape.")
    channels = {image.shape[2] for image in images}
    if len(channels) > 1:
        notes.append("Grey images among colour ones are read as colour.")
    return np.stack([np.broadcast_to(image, (height, width, max(channels))) for image in images])


def _decode(file: Path, mode: str | None) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(file, formats=_FORMATS) as image,
        ):
            if image.mode.startswith(("I", "F")):
                raise InputError(
                    f"{file} has more than 8 bits a channel. Save it with 8, or use an .npz."
                )
            wanted = mode or _native_mode(file, image)
            return (image.convert("RGBA") if image.mode == "P" else image).convert(wanted)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} claims more than the limit of {Image.MAX_IMAGE_PIXELS:,} pixels. "
            "Scale it down or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{file} is truncated, damaged or not an image ({quoted([error])}). "
            "Replace or remove it."
        ) from error


def _native_mode(file: Path, image: Image.Image) -> str:
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise InputError(
            f"{file} has transparent pixels, which may carry the picture. Set data.shape="
            f"[{image.height},{image.width},4] to keep the transparency, or end it in 3 to drop it."
        )
    if image.mode == "P":
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        return "L" if (colours == colours[..., :1]).all() else "RGB"
    return "L" if image.mode in ("1", "L", "LA") else "RGB"
