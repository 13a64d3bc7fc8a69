"""Reads a folder of images as torchvision's ImageFolder and ToTensor do."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.files import reading
from certgsvd.frontends.data import layouts

SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Pillow picks a decoder by content, and some of its others start programs.
DECODERS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP")


def listing(folder: Path) -> tuple[list[Path], list[int] | None, tuple[str, ...] | None]:
    """The images in ImageFolder's order, their classes, and the classes' names unless those are numbers."""
    entries = sorted((e for e in folder.iterdir() if not e.name.startswith(".")), key=lambda e: e.name)
    subfolders = [entry for entry in entries if entry.is_dir()]
    loose = [entry for entry in entries if entry not in subfolders and _is_image(entry.name)]
    if subfolders and loose:
        raise InputError(f"{loose[0]} lies beside the classes' subfolders; move it into one, or away")
    names, groups = [entry.name for entry in subfolders], list(map(_images_below, subfolders))
    if not (files := loose or [file for group in groups for file in group]):
        raise InputError(f"{folder} is a folder with no image in it; images end in {', '.join(SUFFIXES)}")
    if not subfolders:
        return files, None, None
    numbered = all(name.isascii() and name.isdigit() for name in names)
    numbers = list(map(int, names)) if numbered else list(range(len(names)))
    if len(set(numbers)) < len(numbers):
        raise InputError(f"two subfolders of {folder} name the same class number; merge them")
    labels = [number for number, group in zip(numbers, groups, strict=True) for _ in group]
    return files, labels, None if numbered else tuple(names)


def evenly(labels: Sequence[int], limit: int) -> list[int]:
    """The places of so many images, taken from each class in turn: the first ones are all of one class."""
    starts: dict[int, int] = {}
    turns = [place - starts.setdefault(label, place) for place, label in enumerate(labels)]
    return sorted(sorted(range(len(labels)), key=turns.__getitem__)[:limit])


def read_image(path: Path, shape: Shape) -> Tensor:
    """A batch of one, as bytes in the model's shape. It is RGB or, for one channel, as Grayscale gives it."""
    with reading(path), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=DECODERS) as image:
                grey = _channels(image, shape) == 1
                pixels = np.atleast_3d(np.array(image.convert("RGB").convert("L" if grey else "RGB")))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError("it is damaged, or is not an image; remove it, or copy it again") from error
        return layouts.arrange(torch.from_numpy(pixels).permute(2, 0, 1)[None], shape, layouts.FIRST)


def _channels(image: Image.Image, shape: Shape) -> int:
    if image.mode.startswith(("I", "F")):
        raise InputError("it has more than 8 bits a pixel, which RGB would clip; save the samples as an .npz")
    sides, axes = (image.height, image.width), layouts.long_axes(shape)
    for channels in (1, 3):
        orders = (channels, *sides), (*sides, channels), (channels * math.prod(sides),)
        if axes in map(layouts.long_axes, orders):
            return channels
    raise InputError(
        f"it is {image.height} pixels high and {image.width} wide, but the model takes {shape}; resize and "
        "crop the images as for training, or pass an ImageFolder with that transform to certgsvd.radius"
    )


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _images_below(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    return [
        Path(root, name)
        for root, _, names in sorted(os.walk(folder, onerror=fail, followlinks=True))
        if not any(part.startswith(".") for part in Path(root).relative_to(folder).parts)
        for name in sorted(filter(_is_image, names))
    ]
