"""Inputs decoded from chosen points of the lifted space, each with its measured output error."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certgsvd.analyses.gsvd.lift import Decomposition, lengths
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_batch
from certgsvd.core.rigor.machine import repeatable
from certgsvd.display import Displayed
from certgsvd.files import write_arrays
from certgsvd.frontends.data.streams import stacked
from certgsvd.svdnet.module import as_decomposition

MOST_ROWS = MOST_COLUMNS = 64
BATCH = 256
# Null-space steps lead to samples within this share of the data, ranked by the distance of their outputs.
NEIGHBOURHOOD = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Pullbacks(Displayed):
    """A grid of decoded inputs `x`, as (rows, columns, *input shape), clipped to the data's `value_range`.

    `target` is the output that each should have, and `output` is the model's on `x` as stored. `starts`
    holds each row's sample, and `ends` the sample that an interpolation leads to.
    """

    x: Tensor
    target: Tensor
    output: Tensor
    anchor_output: Tensor
    value_range: tuple[float, float]
    starts: Tensor
    ends: Tensor | None

    @property
    def error(self) -> Tensor:
        """‖output − target‖, as (rows, columns)."""
        return (self.output - self.target).norm(dim=2)

    @property
    def relative_error(self) -> Tensor:
        """The error over ‖target − f(x₀)‖."""
        return torch.where(self.error == 0, 0, self.error / (self.target - self.anchor_output).norm(dim=2))

    @public
    def save(self, path: str | Path) -> None:
        """Write an .npz of `x`, `target`, `output` and `error`, row after row."""
        names = "x", "target", "output", "error"
        write_arrays(path, **{name: getattr(self, name).flatten(0, 1) for name in names})


@public
@repeatable()
@torch.no_grad()
def null_samples(
    svd: nn.Module, x: Any, samples: Any, *, columns: int = 8, refine: int = 0, seed: int = 0
) -> Pullbacks:
    """Other inputs with nearly the output of x[i], in one row for each index i in `samples`.

    For f(x) = f(x₀) + UΣv(x), the null-space part of the lift v is what Σ sends to 0, and the row-space part
    is the rest. `x` is (count, *shape), and the decoded grid is (len(samples), columns, *shape).

    The first column decodes v(x[i]) itself. The others keep its row-space part and its length, and take the
    null-space direction of a random sample with a similar output: the decoder knows only such directions.
    `refine` gradient steps on each input then reduce its output error.
    """
    svd, x, samples = _checked(svd, x, samples, (), columns, refine)
    outputs = torch.cat([svd.function(piece.to(svd.anchor.device)) for piece in x.split(BATCH)]).cpu()
    distances = torch.cdist(outputs[samples], outputs).scatter(1, samples[:, None], torch.inf)
    if len(x) < columns:
        raise InputError(f"{columns} columns need as many samples, and there are {len(x)}; lower --columns")
    nearest = distances.argsort(dim=1, stable=True)[:, : max(columns - 1, int(NEIGHBOURHOOD * len(x)))]
    generator = torch.Generator().manual_seed(seed)
    draw = torch.rand(nearest.shape, generator=generator, dtype=torch.float32).argsort(1)
    donors = torch.cat([samples[:, None], nearest.gather(1, draw[:, : columns - 1])], 1)
    own = svd.lift(x[samples]).repeat_interleave(columns, 0)
    borrowed = svd.null_space(svd.lift(x[donors.flatten()]))
    length = lengths(borrowed)
    null = torch.where(length > 0, borrowed / length * lengths(svd.null_space(own)), svd.null_space(own))
    return _decoded(svd, svd.row_space(own) + null, x, refine, x[samples], None)


@public
@repeatable()
@torch.no_grad()
def interpolate(
    svd: nn.Module, x: Any, pairs: Any, *, columns: int = 8, refine: int = 0, hold: bool = False
) -> Pullbacks:
    """Inputs along the straight line from the output of x[i] to that of x[j], for each (i, j) in `pairs`.

    `x` is (count, *shape), and the decoded grid is (len(pairs), columns, *shape). The null-space part of the
    lift, which does not reach the output, moves along too, or with `hold` stays that of x[i]. `refine`
    gradient steps on each input then reduce its output error.
    """
    svd, x, pairs = _checked(svd, x, pairs, (2,), columns, refine)
    starts, ends = x[pairs[:, 0]], x[pairs[:, 1]]
    first = svd.lift(starts)
    step = svd.lift(ends) - first
    along = torch.linspace(0, 1, columns, dtype=step.dtype, device=step.device)[:, None]
    v = first[:, None] + along * (svd.row_space(step) if hold else step)[:, None]
    return _decoded(svd, v.flatten(0, 1), x, refine, starts, ends)


def _checked(
    svd: nn.Module, x: Any, indices: Any, row_shape: tuple[int, ...], columns: int, refine: int
) -> tuple[Decomposition, Tensor, Tensor]:
    svd = as_decomposition(svd)
    x = as_batch(stacked(x)[0], tuple(svd.anchor.shape), "the data").detach().cpu()
    indices = np.asarray(indices)
    if not indices.ndim or indices.shape[1:] != row_shape or not 1 <= len(indices) <= MOST_ROWS:
        raise InputError(f"give 1 to {MOST_ROWS} {'pairs of ' * len(row_shape)}sample numbers")
    if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= len(x):
        raise InputError(f"there are {len(x)} samples, so their numbers are whole, from 0 to {len(x) - 1}")
    if not 2 <= columns <= MOST_COLUMNS or refine < 0:
        raise InputError(f"--columns must be 2 to {MOST_COLUMNS}, and --refine 0 or more")
    return svd, x, torch.tensor(indices.tolist())


def _decoded(
    svd: Decomposition, v: Tensor, data: Tensor, refine: int, starts: Tensor, ends: Tensor | None
) -> Pullbacks:
    low, high = float(data.min()), float(data.max())
    target, x = svd.output(v), svd.unlift(v).clamp(low, high)
    if refine:
        x = _refined(svd, x, target, refine, low, high)
    output = svd.function(x)
    if not (x.isfinite().all() and output.isfinite().all()):
        raise InputError("the model or its decoder overflows on a decoded input; check its weights")
    x, target, output = (part.unflatten(0, (len(starts), -1)).cpu() for part in (x, target, output))
    return Pullbacks(x, target, output, svd.anchor_output.cpu(), (low, high), starts, ends)


def _refined(svd: Decomposition, x: Tensor, target: Tensor, steps: int, low: float, high: float) -> Tensor:
    """The best inputs seen on the way: each step goes where the linearised error would be 0."""
    best, least = x.clone(), torch.full_like(target[:, 0], torch.inf)
    for _ in range(steps + 1):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            error = (svd.function(point) - target).norm(dim=1)
            if not error.requires_grad:
                raise InputError("this model gives no gradients, so its pullbacks cannot be refined")
            (slope,) = torch.autograd.grad(error.sum(), point)
        better = error < least
        best[better], least[better] = x[better], error[better]
        free = torch.where(slope > 0, x > low, x < high)
        slope = (slope * free).reshape(len(x), -1)
        step = (slope * error[:, None] / slope.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        x = (x - step.view_as(x)).clamp(low, high)
    return best
