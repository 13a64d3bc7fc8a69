"""The gradient of a BatchNorm's running variance, taken from the batch that the layer last saw.

In training mode, shrinking the weights before a BatchNorm changes nothing, since the variance shrinks with
them. A constant running variance would hide that, and the optimiser would go on shrinking them in vain.
"""

from typing import Any

import torch
from torch import Tensor, nn


class BatchVariance:
    """A forward pre-hook. It holds the layer's input until the gradient has passed through that."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.held.clear()
        if layer.training and inputs and inputs[0].requires_grad and torch.is_grad_enabled():
            self.held.append(inputs[0])
            inputs[0].register_hook(lambda _: self.held.clear())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module must not take a batch with it."""
        return BatchVariance, ()

    def running(self, layer: Any) -> Tensor:
        """The layer's running variance, which changes by the same share as the batch's."""
        variance = layer.running_var
        if not (self.held and layer.training and torch.is_grad_enabled()):
            return variance.clone()  # The next batch changes it in place.
        batch = _Variance.apply(self.held[0]) + layer.eps
        return variance + (variance + layer.eps) * (batch / batch.detach() - 1)


class _Variance(torch.autograd.Function):
    """Each channel's. On the CPU, torch.var and its gradient take longer than the convolution before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        along = (-1, *[1] * (x.ndim - 2))
        return (x - mean.view(along)).mul_((gradient * (2 * len(mean) / x.numel())).view(along))
