"""A differentiable estimate of the L2 Lipschitz bound that certgsvd can prove. It is not a bound.

That bound is the optimum of a semidefinite program, which `search.ellipsoids.ascent` approaches from below
by a power iteration on a few columns. As in spectral normalisation, the columns are kept between steps of
training and advanced a little at each, and the gradient is that of one pass with the columns held fixed.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.calls import public
from certgsvd.core.errors import InputError, ProofFailure
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.modules import BATCH_NORMS
from certgsvd.frontends.pytorch.wrappers import unwrapped
from certgsvd.options import checked_count
from certgsvd.search.ellipsoids.ascent import Ascent
from certgsvd.training.batch_norm import BatchVariance
from certgsvd.training.live import LiveGraph

# Without it the columns collapse onto the steepest directions, and miss those that training makes steeper.
NOISE = 1e-2
FIRST_STEPS = 32


class LipschitzEstimate(nn.Module):
    """Call it for a scalar that follows the module's live parameters, and is differentiable in them.

    It is about the module's function in eval mode, on all inputs, whichever mode the module is in.
    `example` is a batch, of which only the shape is used. `mean`, `std`, `input`, `fixed` and `output` are
    as for `trace`. With `logits`, a final softmax or sigmoid is left out. Each call advances the iteration
    by `steps`, on so many `columns`. `state_dict` holds the iteration, and none of the module.

    Call it after the module's forward pass: a BatchNorm in training mode then gets its true gradient.
    """

    columns: Tensor
    log_gain: Tensor
    calls: Tensor

    @public
    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        *,
        columns: int = 16,
        steps: int = 1,
        seed: int = 0,
        logits: bool = False,
        mean: Statistics = None,
        std: Statistics = None,
        input: str | None = None,
        fixed: Mapping[str, Tensor] | None = None,
        output: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(example, Tensor) or example.ndim < 2 or not example.is_floating_point():
            raise InputError("the example must be a floating-point batch, such as torch.zeros(1, 3, 32, 32)")
        self.steps, self.seed = checked_count(steps, "steps"), seed
        module, ports = unwrapped(module), Ports(input, dict(fixed or {}), output)
        self._live = LiveGraph(module, tuple(example.shape[1:]), mean, std, ports, logits)
        # In a plain dict, so that the module's parameters do not become this one's.
        self._layers = dict(module.named_modules(remove_duplicate=False))
        self._variances = {
            layer: BatchVariance() for layer in module.modules() if isinstance(layer, BATCH_NORMS)
        }
        for layer, hook in self._variances.items():
            weakref.finalize(self, layer.register_forward_pre_hook(hook).remove)
        wide = any(weight.dtype == torch.float64 for weight in module.parameters())
        dtype = torch.float64 if wide else torch.float32
        self._ascent = Ascent(self._live.graph, checked_count(columns, "columns"), dtype, seed)
        self.register_buffer("columns", self._ascent.x)
        for index, push in self._ascent.pushes.items():
            self.register_buffer(f"push_{index}", push)
        self.register_buffer("log_gain", torch.zeros(()))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, steps: int | None = None) -> Tensor:
        """The estimate, after so many `steps` if given. It approaches the provable bound from below."""
        steps = self.steps if steps is None else checked_count(steps, "steps")
        device = next(self._layers[""].parameters(), self.columns).device
        with_gradient = torch.is_grad_enabled()
        # The columns outlive the call, so they must not be made in inference mode.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradient),
            torch.autocast(device.type, enabled=False),
        ):
            steps = steps if self.calls else max(steps, FIRST_STEPS)
            gain = self._advanced(steps, device, self._ascent.dtype)
            if gain.dtype == torch.float32 and not gain.isfinite():
                # Either the gain is past float32's range, or the weights are not finite.
                wide = self._advanced(steps, device, torch.float64)
                return wide if wide.isfinite() else self._advanced(0, device, torch.float32)
            return gain

    def _advanced(self, steps: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        ascent = self._resumed(device, dtype)
        ascent.graph = self._live.refreshed(ascent.graph, self._weight, dtype)
        with torch.no_grad():
            for _ in range(steps):
                try:
                    ascent.step()
                except ProofFailure:  # The gain is 0 or not finite, which the pass below returns.
                    break
                self._keep(ascent)
        return self._resumed(device, dtype).held_gain()

    def _resumed(self, device: torch.device, dtype: torch.dtype) -> Ascent:
        """The buffers are the state: they may have been loaded or moved since the last call."""
        if (self._ascent.graph.device, self._ascent.dtype) != (device, dtype):
            self._ascent = Ascent(self._live.graph.to(device), len(self.columns), dtype, self.seed)
        ascent = self._ascent
        ascent.noise, ascent.gain = NOISE, math.exp(self.log_gain)
        ascent.generator.manual_seed(self.seed + int(self.calls))
        ascent.x = self.columns.to(device, dtype)
        ascent.pushes = {i: getattr(self, f"push_{i}").to(device, dtype) for i in ascent.pushes}
        return ascent

    def _keep(self, ascent: Ascent) -> None:
        if ascent.x.isfinite().all():
            self._buffers.update({f"push_{index}": push for index, push in ascent.pushes.items()})
            self._buffers.update(
                columns=ascent.x, log_gain=torch.tensor(math.log(ascent.gain)), calls=self.calls + 1
            )

    def _weight(self, name: str) -> Tensor:
        path, _, own = name.rpartition(".")
        layer: Any = self._layers[path]
        if own == "running_var" and layer in self._variances:
            return self._variances[layer].running(layer)
        return getattr(layer, own)
