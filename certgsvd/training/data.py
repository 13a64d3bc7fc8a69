"""Training data in batches, and samples that are held out of it.

Unlike `frontends.data.streams`, it goes through the data many times, in any order, and copies none of it.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends.data import Samples, check_options, converted
from certgsvd.frontends.data.arrays import Arrays, real_tensor, require_one_label_each, samples_and_labels
from certgsvd.frontends.data.mapped import open_samples
from certgsvd.frontends.data.streams import is_indexed
from certgsvd.training.loop import equal_batches

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 1000


@dataclass(frozen=True)
class Indexed:
    """Samples that can be taken in any order."""

    size: int
    take: Callable[[Tensor], Any]

    def batches(self, indices: Tensor, batch_size: int) -> Iterator[Any]:
        return map(self.take, equal_batches(indices, batch_size))


class TrainingData:
    """`held_out` is a batch in memory, and `batches()` is one epoch: about `count` batches of other samples.

    Without data of their own, the held-out samples are drawn at random from `data`. A training sample that
    equals one of them is left out too, and `left_out` counts those of the last epoch.
    """

    def __init__(
        self,
        data: Any,
        held_out: Any,
        held_out_count: int | None,
        shape: Shape,
        batch_size: int,
        scale: float | None,
        layout: str | None,
    ) -> None:
        check_options(scale, layout, None)
        self._shape, self._scale, self._layout, self.left_out = shape, scale, layout, 0
        source, self._batch_size = _opened(data, batch_size), batch_size
        self._epoch: Callable[[], Iterable[Any]]
        if isinstance(source, Indexed):
            order, kept = torch.randperm(source.size), 0
            if held_out is None:
                kept = held_out_count or min(math.ceil(HELD_OUT_SHARE * source.size), MOST_HELD_OUT)
            if source.size - kept < 2:
                raise InputError(f"of {source.size} samples, {kept} are held out: too few are left to train")
            rest = order[kept:]
            self._epoch = lambda: source.batches(rest[torch.randperm(len(rest))], batch_size)
            self.count = math.ceil(len(rest) / batch_size)
            if held_out is None:
                held_out = _pair(source.take(order[:kept].sort().values))
        elif held_out is None:
            raise InputError("samples cannot be set aside from a DataLoader or a stream; give held_out too")
        else:
            self._epoch, self.count = lambda: source, _length(source)
        self.held_out = self._in_memory(_opened(held_out, batch_size), held_out_count)
        self._digests = _digests(self.held_out[0])

    def batches(self) -> Iterator[Arrays]:
        self.left_out, used = 0, False
        for x, y in map(self._fitted, self._epoch()):
            if (y is None) != (self.held_out[1] is None):
                raise InputError("only one of the training data and the held-out data has labels; give both")
            if (copies := torch.isin(_digests(x), self._digests)).any():
                self.left_out += int(copies.sum())
                x, y = x[~copies], None if y is None else y[~copies]
            if len(x) > 1 or (len(x) and self._batch_size == 1):
                used = True
                yield x, y
        if not used:
            raise InputError("no samples are left to train on beside the held-out ones; hold out others")

    def _fitted(self, batch: Any) -> Arrays:
        x, y = _pair(batch)
        try:
            return converted(x.cpu(), self._shape, self._scale, self._layout), None if y is None else y.cpu()
        except InputError as error:
            raise InputError(f"in a batch of the data, {error}") from error

    def _in_memory(self, source: Indexed | Iterable[Any], count: int | None) -> Arrays:
        if isinstance(source, Indexed):
            source = source.batches(torch.arange(source.size)[:count], self._batch_size)
        parts, size = [], 0
        for batch in source:
            parts.append(self._fitted(batch))
            if (size := size + len(parts[-1][0])) >= (count or math.inf):
                break
        if not size:
            raise InputError("the held-out data holds no samples")
        xs, ys = zip(*parts, strict=True)
        return torch.cat(xs)[:count], None if ys[0] is None else torch.cat(ys)[:count]


def _opened(data: Any, batch_size: int) -> Indexed | Iterable[Any]:
    if isinstance(data, str | Path):
        data = open_samples(Path(data))
    if isinstance(data, Samples):
        data = data.x, data.y
    if isinstance(data, IterableDataset):
        return DataLoader(data, batch_size)
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, Tensor | np.ndarray | tuple):
        x, y = _pair(data)
        source = Indexed(len(x), lambda rows: (x[rows], None if y is None else y[rows]))
    elif is_indexed(data) or _is_list(data):
        source = Indexed(len(data), lambda rows: default_collate([data[row] for row in rows.tolist()]))
    else:
        raise InputError(
            f"the data is a {type(data).__name__}; give a file, a tuple (x, y), a Dataset or a DataLoader"
        )
    if not source.size:
        raise InputError("the data holds no samples")
    return source


def _is_list(data: Any) -> bool:
    return isinstance(data, list) and all(isinstance(item, Tensor | np.ndarray | tuple) for item in data)


def _length(batches: Any) -> int:
    try:
        return max(len(batches), 1)
    except TypeError:
        return max(sum(1 for _ in batches), 1)


def _pair(batch: Any) -> Arrays:
    x, y = samples_and_labels(batch, "a batch of the data")
    if not all(
        isinstance(part, Tensor | np.ndarray) and part.ndim for part in ([x] if y is None else [x, y])
    ):
        raise InputError("a batch must be a tensor of samples, or a pair (samples, labels) of tensors")
    # torch warns of a read-only array, as a mapped one is.
    with warnings.catch_warnings(action="ignore"):
        x, y = real_tensor(x), None if y is None else real_tensor(y)
    require_one_label_each(x, y)
    return x, y


def _digests(x: Tensor) -> Tensor:
    """An int64 for each sample. Equal samples share it, and others hardly ever."""
    bits = (x.float() + 0.0).reshape(len(x), -1).view(torch.int32)  # Adding 0 makes −0 equal to it.
    return (bits * _factors(bits.shape[1])).sum(1)


@functools.lru_cache(1)
def _factors(size: int) -> Tensor:
    return torch.randint(2**62, (size,), generator=torch.Generator().manual_seed(0)) * 2 + 1
