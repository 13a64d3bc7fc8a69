"""The generalized SVD f(x) = f(x₀) + UΣv(x), with its lift v (lemmas `lift` and `lift-distances`)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_batch
from certgsvd.core.rigor.rounding import power_of_two_near
from certgsvd.display import Displayed


class Decomposition(Displayed, nn.Module):
    """U, σ and the lift of any function from batches (batch, *anchor.shape) to (batch, p).

    Methods take tensors or arrays, are batched and differentiable, and work in float64.
    """

    U: Tensor
    sigma: Tensor
    anchor: Tensor
    anchor_output: Tensor
    certified = False

    def __init__(
        self, function: Callable[[Tensor], Tensor], anchor: Tensor, U: Tensor, sigma: Tensor, slack: float
    ) -> None:
        super().__init__()
        self.function, self.slack = function, slack
        # A product's last bits depend on the layout, and a saved U comes back contiguous.
        self.register_buffer("U", U.contiguous())
        self.register_buffer("sigma", sigma)
        self.register_buffer("anchor", anchor)
        self.register_buffer("anchor_output", function(anchor[None])[0].detach())
        if not self.anchor_output.isfinite().all():
            raise InputError("the model overflows at the anchor; choose another with --anchor")

    @property
    def lifted_size(self) -> int:
        """The number of entries of v."""
        return len(self.sigma) + self.anchor.numel()

    @property
    def Sigma(self) -> Tensor:
        """[diag(σ) 0], with one column for each entry of v."""
        return nn.functional.pad(self.sigma.diag(), (0, self.lifted_size - len(self.sigma)))

    @property
    def distortion(self) -> tuple[float | None, float | None]:
        """Proved bounds on ‖v(x) − v(x′)‖/‖x − x′‖; None for a side that is not proved."""
        return None, None

    def lift(self, x: Any) -> Tensor:
        """v(x), as (batch, p + n), with ‖v(x)‖ = ‖x − x₀‖."""
        x = as_batch(x, tuple(self.anchor.shape), "the input").to(self.anchor.device)
        step = (x - self.anchor).reshape(len(x), -1)
        length = lengths(step)
        moved = length > 0
        head = (self.function(x) - self.anchor_output) @ self.U / self.sigma
        if not (head.isfinite().all() and length.isfinite().all()):
            raise InputError("the model overflows at this input, so it cannot be lifted")
        share = self._admitted(torch.where(moved, head / torch.where(moved, length, 1), 0), x)
        return torch.cat([share * length, (1 - share.square().sum(1, keepdim=True)).sqrt() * step], 1)

    def unlift(self, v: Any) -> Tensor:
        """The x with v(x) = v, as (batch, *input shape)."""
        v = self._lifted(v)
        tail = v[:, len(self.sigma) :]
        length = lengths(tail)
        step = tail / torch.where(length > 0, length, 1) * lengths(v)
        return self.anchor + step.view(len(v), *self.anchor.shape)

    def output(self, v: Any) -> Tensor:
        """f(x₀) + UΣv, as (batch, p)."""
        return self.anchor_output + (self._lifted(v)[:, : len(self.sigma)] * self.sigma) @ self.U.T

    def row_space(self, v: Any) -> Tensor:
        """The projection of v on the row space of UΣ: all of v that reaches the output."""
        rank = int(self.sigma.count_nonzero())
        return nn.functional.pad(self._lifted(v)[:, :rank], (0, self.lifted_size - rank))

    def null_space(self, v: Any) -> Tensor:
        """The rest of v, which UΣ maps to 0."""
        return self._lifted(v) - self.row_space(v)

    def forward(self, x: Any) -> Tensor:
        return self.output(self.lift(x))

    def _admitted(self, share: Tensor, x: Tensor) -> Tensor:
        """g(h)/‖h‖ for each input, which must be shorter than 1 for the lift to exist."""
        outside = int((share.square().sum(1) >= 1).sum())
        if outside:
            raise InputError(
                f"{outside} of {len(x)} inputs move the output further than σ allows, so they have no lift; "
                "estimate σ from more data, or raise the slack"
            )
        return share

    def _lifted(self, v: Any) -> Tensor:
        return as_batch(v, (self.lifted_size,), "the lifted input").to(self.anchor.device)


def lengths(rows: Tensor) -> Tensor:
    """Euclidean norms, as a column, whose squares cannot overflow or underflow."""
    scale = power_of_two_near(rows.detach().abs().amax(1, keepdim=True))
    return torch.linalg.vector_norm(rows / scale, dim=1, keepdim=True) * scale
