"""Margin bounds from auto_LiRPA's CROWN and CROWN-Optimized."""

import contextlib
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.region import Region
from certgsvd.core.errors import InputError
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.graph import Graph
from certgsvd.core.rigor.rounding import known_below
from certgsvd.search.auto_lirpa import compatibility
from certgsvd.search.auto_lirpa.module import WAY_OUT, Rebuilt

# About how many entries one matrix of rows may hold, over a chunk of samples.
CPU_ENTRIES = 2**24
GPU_ENTRIES = 2**28


class AutoLirpa:
    """auto_LiRPA on one graph, on the graph's device. It computes in float32 with no rounding control.

    `optimised` chooses CROWN-Optimized over CROWN. `conv_mode` ("patches" or "matrix") and `chunk`
    (samples in a call) are worked out from the graph unless they are given.
    """

    def __init__(
        self, graph: Graph, optimised: bool, *, conv_mode: str | None = None, chunk: int | None = None
    ) -> None:
        self._graph, self._package = graph, compatibility.load()
        module = Rebuilt(graph)
        self._sample_shape = module.sample_shape
        self._chunk = chunk or _chunk_size(graph)
        options = {
            "conv_mode": conv_mode or ("patches" if module.takes_patches else "matrix"),
            # Its sparse slopes fail on a layer with no unstable neuron, or with hardly a stable one.
            "sparse_features_alpha": False,
            "sparse_spec_alpha": False,
        }
        example = torch.zeros(1, *module.sample_shape, dtype=torch.float32, device=graph.device)
        with _failures_explained(), compatibility.tracing():
            self._bounded = self._package.BoundedModule(module, example, options, device=graph.device)
        self._bounded.eval()
        # It can optimise a max-pool's slopes only where no activation follows.
        tuned, pool = self._bounded.optimizable_activations, self._package.operators.BoundMaxPool
        tuned[:-1] = [layer for layer in tuned[:-1] if not isinstance(layer, pool)]
        self._method = "CROWN-Optimized" if optimised and tuned else "CROWN"

    def margin_bounds(self, region: Region, specs: Tensor) -> Tensor:
        """Lower bounds (B, m) on specs·f over the region, for `specs` (B, m, p); −∞ where it has none.

        Rounding can put them above the true minimum.
        """
        graph = self._graph
        if not len(region) or region.centers.shape[1:] != graph.input.shape:
            raise InputError(f"a region needs one or more samples of shape {graph.input.shape}")
        if specs.ndim != 3 or (len(specs), specs.shape[2]) != (len(region), graph.output.size):
            raise InputError(f"the margins have shape {tuple(specs.shape)}, not (samples, margins, outputs)")
        parts, done = [], 0
        with _failures_explained(), compatibility.contained():
            while done < len(region):
                samples = slice(done, done + self._chunk)
                try:
                    parts.append(self._bounds(region[samples], specs[samples]))
                    done = samples.stop
                except torch.OutOfMemoryError:
                    if self._chunk == 1:
                        raise
                    self._chunk //= 2
        return known_below(torch.cat(parts).double())

    def _bounds(self, region: Region, specs: Tensor) -> Tensor:
        centers, low, high = (
            x.detach().float().reshape(-1, *self._sample_shape) for x in (region.centers, *region.hull())
        )
        perturbation = self._package.PerturbationLpNorm(norm=math.inf, x_L=low, x_U=high)
        # Its shortcut for the first layer would read only the box.
        vars(self._bounded).pop("check_IBP_first_linear", None)
        if region.norm == 2:
            _narrow_to_balls(self._package, perturbation, region.radii.float())
            self._bounded.check_IBP_first_linear = lambda node: False
        with torch.set_grad_enabled(self._method != "CROWN"):
            lower, _ = self._bounded.compute_bounds(
                x=(self._package.BoundedTensor(centers, perturbation),),
                C=specs.detach().to(centers).contiguous(),
                method=self._method,
                bound_upper=False,
            )
        return lower.detach()


def _narrow_to_balls(package: ModuleType, box: Any, radii: Tensor) -> None:
    """Make a box perturbation bound each linear function on the samples' L2 balls as well.

    auto_LiRPA's own L2 ball has one radius for the batch and no box, and its interval pass takes the
    ball for a point at a sum or an activation.
    """
    point, unit_ball = package.PerturbationLpNorm(0.0), package.PerturbationLpNorm(1.0, norm=2)

    def concretize(centers: Tensor, rows: Any, sign: int = -1, **options: Any) -> Tensor | None:
        if rows is None:
            return None
        on_box = package.PerturbationLpNorm.concretize(box, centers, rows, sign, **options)
        reach = unit_ball.concretize(torch.zeros_like(centers), rows, sign).reshape(on_box.shape)
        on_ball = point.concretize(centers, rows, sign) + per_sample(radii, reach) * reach
        return on_ball.maximum(on_box) if sign < 0 else on_ball.minimum(on_box)

    box.concretize = concretize


def _chunk_size(graph: Graph) -> int:
    rows = max([graph.output.size, *(node.size for node in graph.nodes[1:] if not node.is_linear)])
    entries = CPU_ENTRIES if graph.device.type == "cpu" else GPU_ENTRIES
    return max(entries // (rows * max(node.size for node in graph.nodes)), 1)


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])
        raise InputError(f"auto_LiRPA failed on this model ({cause[:200]}); {WAY_OUT}") from error
