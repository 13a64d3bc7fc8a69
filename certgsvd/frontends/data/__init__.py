"""Reads files into what fits the model's input: samples with their labels, one sample, or a domain."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Shape
from certgsvd.files import reading
from certgsvd.frontends.data import arrays, layouts, tables
from certgsvd.frontends.labels import as_labels
from certgsvd.frontends.properties import read_vnnlib
from certgsvd.frontends.spool import Spool
from certgsvd.frontends.units import in_pixel_units, look_like_bytes

UNKNOWN_SCALE = (
    "their scale is not known; pass --scale 255 if the model takes values from 0 to 1, or --scale 1 if it "
    "takes them as they are"
)


@dataclass(frozen=True, eq=False)
class Samples:
    """`x` is finite, float32 or float64, with samples along its first axis; `y` holds int64 classes.

    `classes` are their names, where the data has any.
    """

    x: Tensor
    y: Tensor | None
    classes: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        labels = "no labels" if self.y is None else "labels"
        return f"<Samples: {len(self.x):,} of shape {tuple(self.x.shape[1:])}, with {labels}>"


@public
def read_data(
    path: str | Path,
    shape: Sequence[int],
    *,
    label_column: str | int | None = None,
    scale: float | None = None,
    layout: str | None = None,
    limit: int | None = None,
    labelled: bool = True,
) -> Samples:
    """The first `limit` samples, exactly as stored unless `scale` divides them.

    A folder holds images, with a subfolder for each class. Their `scale` is 255 by default, and `limit`
    takes them from each class in turn.

    The labels are not yet checked against the model's classes: `as_labels` does that.
    Unless `labelled` they are left out, and may be anything, such as the targets of a regression.
    """
    check_options(scale, layout, limit)
    path, shape = Path(path), tuple(shape)
    if path.is_dir():
        if label_column is not None:
            raise InputError(
                "--label-column is for .csv and .tsv files; a folder's labels are its subfolders"
            )
        return _read_folder(path, shape, scale or 255, limit, labelled)
    with reading(path):
        x, y = read_stored(path, label_column, limit)
        if _is_table(path) and label_column is None and x.shape[1] == math.prod(shape) + 1:
            raise InputError(
                f"it has {x.shape[1]} columns, and the model takes {math.prod(shape)} values; "
                "if one column holds the labels, pass its name or position as --label-column"
            )
        if _lacks_batch_axis(x, shape):
            x = x[None]
        labels = None if y is None or not labelled else as_labels(y, len(x), None, multilabel=None)[:limit]
        return Samples(converted(x[:limit], shape, scale, layout), labels)


def read_data_for(network: Network, path: str | Path | os.PathLike[str], **options: Any) -> Samples:
    """As `read_data`, with what only the model can show to be wrong."""
    path = Path(path)
    if path.is_dir() and options.get("scale") is None and in_pixel_units(network):
        raise InputError(
            "the mean and std are for pixels up to 255, but a folder's images are read from 0 to 1; "
            "pass --scale 1 to keep their values"
        )
    samples = read_data(path, network.input_shape, **options)
    if (
        samples.classes
        and not network.classes
        and len(samples.classes) != (classes := max(network.output_size, 2))
    ):
        raise InputError(
            f"{path} has {len(samples.classes)} subfolders and the model has {classes} classes, so the order "
            "of their names does not number them; name each by its class number, add empty ones for the "
            "classes that are missing, or pass --ignore-labels"
        )
    return samples


def _read_folder(folder: Path, shape: Shape, scale: float, limit: int | None, labelled: bool) -> Samples:
    from certgsvd.frontends.data import images

    files, labels, classes = images.listing(folder)
    places, spool = images.evenly(labels or [0] * len(files), limit or len(files)), Spool()
    for place in places:
        spool.append(converted(images.read_image(files[place], shape), shape, scale, None))
    if labels is None or not labelled:
        return Samples(spool.joined(), None)
    return Samples(spool.joined(), as_labels([labels[place] for place in places], len(places), None), classes)


def read_sample(
    path: str | Path, shape: Shape, *, scale: float | None = None, layout: str | None = None
) -> Tensor:
    """The file's only sample, in float64. It may be stored with or without a batch axis."""
    check_options(scale, layout, None)
    path, shape = Path(path), tuple(shape)
    with reading(path):
        x, _ = read_stored(path, None, None)
        if x.numel() > math.prod(shape) == math.prod(x.shape[1:]):
            raise InputError(f"it holds {len(x)} samples, where one is needed; save that one alone")
        return converted(x[None], shape, scale, layout)[0].double()


def read_domain(
    shape: Shape,
    *,
    box: Sequence[float] | None,
    vnnlib: str | Path | None,
    center: str | Path | None,
    within: float | None,
    scale: float | None,
    layout: str | None,
) -> Domain:
    """The domain that the options of those names describe."""
    if box and vnnlib:
        raise InputError("--box and --vnnlib each give a box; keep one")
    ends = read_vnnlib(vnnlib, shape) if vnnlib else Domain(*box or ())
    sample = read_sample(center, shape, scale=scale, layout=layout) if center else None
    return Domain(ends.low, ends.high, sample, within, ends.pinned)


def check_options(scale: float | None, layout: str | None, limit: int | None) -> None:
    single = torch.finfo(torch.float32)
    if scale is not None and not single.tiny <= scale <= single.max:
        raise InputError(f"--scale must be a positive number, such as 255, not {scale}")
    if layout not in (None, layouts.FIRST, layouts.LAST):
        raise InputError(f"--layout must be {layouts.FIRST} or {layouts.LAST}, not {layout!r}")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}")


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in tables.SUFFIXES


def _lacks_batch_axis(x: Tensor, shape: Shape) -> bool:
    if x.ndim <= 1:
        return not x.ndim or len(x) == math.prod(shape)
    return len(x) > 1 and sorted(layouts.long_axes(x.shape)) == sorted(layouts.long_axes(shape))


def read_stored(path: Path, label_column: str | int | None, limit: int | None) -> arrays.Arrays:
    if _is_table(path):
        return tables.read_table(path, label_column, limit)
    if path.suffix.lower() not in arrays.READERS:
        raise InputError(f"a data file must end in one of {', '.join([*arrays.READERS, *tables.SUFFIXES])}")
    if label_column is not None:
        raise InputError("--label-column is for .csv and .tsv files; store the labels as 'y' beside 'x'")
    x, y = arrays.read_arrays(path)
    if not x.numel():
        raise InputError("it holds no samples")
    return x, y


def converted(stored: Tensor, shape: Shape, scale: float | None, layout: str | None) -> Tensor:
    if stored.dtype == torch.uint8 and scale is None:
        raise InputError(f"the samples are bytes (uint8), and {UNKNOWN_SCALE}")
    x = _exact_floats(layouts.arrange(stored, shape, layout))
    _require_finite(x, "holds a NaN or an infinity; remove or repair it")
    if scale is None and look_like_bytes(x, shape):
        raise InputError(f"the samples look like images of whole numbers up to 255, and {UNKNOWN_SCALE}")
    if scale not in (None, 1):
        x = x.float() / scale
        _require_finite(x, "overflows float32 when divided; check --scale")
    return x


def _exact_floats(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return x if x.dtype == torch.float64 else x.float()
    if x.dtype.itemsize <= 2:
        return x.float()
    wide = x.double()
    if wide.abs().max() >= 2**53:
        raise InputError("it holds integers of 2^53 or more, which float64 would round; rescale them")
    return wide


def _require_finite(x: Tensor, problem: str) -> None:
    finite = x.isfinite().reshape(len(x), -1).all(1)
    if not finite.all():
        raise InputError(f"sample {int((~finite).nonzero()[0])} {problem}")
