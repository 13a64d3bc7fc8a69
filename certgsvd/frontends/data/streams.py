"""Reads samples batch by batch from whatever holds them: arrays, lists, Datasets and DataLoaders."""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_batch, as_numbers
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.data import Samples
from certgsvd.frontends.data.arrays import Arrays, samples_and_labels
from certgsvd.frontends.data.layouts import long_axes
from certgsvd.frontends.spool import pieces

SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Stream:
    """Samples that can be read once. An item is a sample or a batch, alone, with labels, or in a dict."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.batched = _is_array(source) or (
            isinstance(source, DataLoader) and source.batch_sampler is not None
        )
        items = map(_split, [source] if _is_array(source) else _items(source))
        if (first := next(items, None)) is None:
            raise InputError("the data holds no samples")
        self._first, self._items = _as_samples(first[0]), itertools.chain([first], items)

    @property
    def shape(self) -> Shape:
        """Of one sample, for a model that does not say what it takes."""
        if not (shape := tuple(self._first.shape[self.batched :])):
            raise InputError(
                f"the data has shape {tuple(self._first.shape)}, so it has no batch axis; pass x[None] for "
                "one sample, or x[:, None] for samples of one number"
            )
        return shape

    @property
    def example(self) -> Tensor:
        """A batch of zeros, to trace a module with."""
        batch = len(self._first) if self.batched and self._first.ndim else 1
        return torch.zeros((), dtype=torch.float32).expand(batch or 1, *self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self._first.dtype, torch.float32)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names that a torchvision data set gives its labels, unless it renumbers those."""
        owner = self.source
        while isinstance(owner, DataLoader | Subset):
            owner = owner.dataset
        names = getattr(owner, "classes", None) if isinstance(owner, Dataset) else None
        if getattr(owner, "target_transform", None) or not isinstance(names, list | tuple):
            return None
        return tuple(names) if all(isinstance(name, str) for name in names) else None

    def batches(self, shape: Shape, labelled: bool = True) -> Iterator[Arrays]:
        """Finite float64 samples of that shape on the CPU, with their labels if they have any."""
        size, has_labels = math.prod(shape), None
        for values, target in self._items:
            x, y = _as_samples(values), None if target is None or not labelled else _as_labels(target)
            if has_labels not in (None, y is not None):
                raise InputError("some samples have a label and others have none; give all one, or none")
            has_labels = y is not None
            # One sample alone. Only a list's or a Dataset's may be flat, since an array's rows are samples.
            exact = long_axes(x.shape) == long_axes(shape) and not isinstance(self.source, DataLoader)
            if x.shape[1:].numel() != size or not x.ndim:
                x = x[None] if exact or not self.batched else x
            if not x.ndim:
                raise InputError(f"the data is one number, but a sample has the shape {shape}")
            if y is not None and len(x) == 1:
                y = y.reshape(1, -1)
            if y is not None and y.shape[:1] != x.shape[:1]:
                raise InputError(f"a batch of {len(x)} samples has labels of shape {tuple(y.shape)}")
            start = 0
            for piece in pieces(x) if len(x) else ():
                own = None if y is None else y.reshape(len(x), -1)[start : start + len(piece)]
                start += len(piece)
                yield as_batch(piece, shape, "the data").detach().cpu(), own


def stacked(x: Any, y: Any = None) -> tuple[Any, Any]:
    """Samples in any form as one batch in memory, with `y` or else their own labels. An array is kept."""
    if isinstance(x, str | os.PathLike):
        raise InputError("this call takes no path; pass what certgsvd.read_data(path, shape) returns")
    x, y = with_labels(x, y)
    if _is_array(x):
        return x, y
    if y is not None:
        require_order(x, "the labels")
    stream = Stream(x)
    samples, labels = zip(*stream.batches(stream.shape, y is None), strict=True)
    return torch.cat(samples).to(stream.dtype), y if labels[0] is None else torch.cat(labels).squeeze(1)


def require_order(x: Any, what: str) -> None:
    if _shuffles(x):
        raise InputError(f"the DataLoader shuffles, so {what} would not match its samples; use shuffle=False")


def is_indexed(source: Any) -> bool:
    """Whether it is a Dataset whose samples can be taken in any order."""
    return (
        isinstance(source, Dataset) and not isinstance(source, IterableDataset) and hasattr(source, "__len__")
    )


def with_labels(x: Any, y: Any) -> tuple[Any, Any]:
    """What `read_data` returns, taken apart. Samples in any other form stay as they are."""
    if not isinstance(x, Samples):
        return x, y
    require_one_source(x.y, y)
    return x.x, x.y if y is None else y


def require_one_source(own: Any, y: Any) -> None:
    if own is not None and y is not None:
        raise InputError("the data holds its own labels; leave out y")


def _shuffles(source: Any) -> bool:
    return isinstance(source, DataLoader) and any(
        isinstance(getattr(owner, "sampler", None), SHUFFLERS) for owner in (source, source.batch_sampler)
    )


def _is_array(source: Any) -> bool:
    """Whether it is one block of numbers, such as a tensor, a data frame or nested lists."""
    if isinstance(source, list | tuple):
        return bool(source) and _depth(source) is not None
    return hasattr(source, "__array__") and not isinstance(source, Dataset)


def _depth(values: Any) -> int | None:
    """How deeply lists of plain numbers nest, judged by their ends. None for anything else."""
    if isinstance(values, numbers.Number):
        return 0
    if not isinstance(values, list | tuple) or not values:
        return None
    first = _depth(values[0])
    return None if first is None or first != _depth(values[-1]) else first + 1


def _items(source: Any) -> Iterable[Any]:
    if is_indexed(source):
        return (source[index] for index in range(len(source)))
    if not isinstance(source, Iterable) or isinstance(source, Mapping | str | bytes):
        raise InputError(
            "the samples must be a tensor, an array, a list of them, a Dataset with a length, a DataLoader "
            f"or a path, not a {type(source).__name__}"
        )
    return source


def _split(item: Any) -> tuple[Any, Any]:
    return (item, None) if _is_array(item) else samples_and_labels(item, "an item of the data")


def _as_samples(values: Any) -> Tensor:
    if type(values).__module__.startswith("PIL."):
        raise InputError("the samples are PIL images; give the data set a transform that ends in a tensor")
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        values = np.asarray(values)
    if str(getattr(values, "dtype", "")).endswith("uint8"):
        raise InputError("the samples are uint8, whose scale is ambiguous; convert them as the model expects")
    if "complex" in str(getattr(values, "dtype", "")):
        raise InputError("the samples are complex; give real ones, as the model takes them")
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and not _is_array(values):
        raise InputError("a batch of the data is a list; give the DataLoader a collate_fn that stacks it")
    return as_numbers(values, "the data")


def _as_labels(values: Any) -> Tensor:
    return torch.atleast_1d(as_numbers(values, "a label")).detach().cpu()
