"""The Lanczos iteration for a largest eigenvalue. It proves nothing: it says where a proof should aim."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

STEPS_PER_LOOK = 8


def lanczos(
    multiply: Callable[[Tensor], Tensor], start: Tensor
) -> Iterator[tuple[Tensor, list[Tensor], list[Tensor]]]:
    """The recurrence A·qₖ = βₖ₋₁·qₖ₋₁ + αₖ·qₖ + βₖ·qₖ₊₁ for a batch of Hermitian A, from `start` (batch, n).

    Step k yields the unit vector qₖ, α₁…αₖ and β₁…βₖ. Lost orthogonality only repeats eigenvalues.
    """
    vector, previous = start / start.norm(dim=1, keepdim=True), torch.zeros_like(start)
    alphas, betas = [], [start.real.new_zeros(len(start))]
    while True:
        image = multiply(vector) - betas[-1][:, None] * previous
        alphas.append(torch.linalg.vecdot(vector, image).real)
        image = image - alphas[-1][:, None] * vector
        betas.append(image.norm(dim=1))
        yield vector, alphas, betas[1:]
        previous, vector = vector, image / betas[-1][:, None].clamp(min=torch.finfo(image.dtype).tiny)


def tridiagonal(alphas: list[Tensor], betas: list[Tensor]) -> Tensor:
    """The lower triangle of A in the basis q₁…qₖ, as (batch, k, k) in float64."""
    return (torch.stack(alphas, 1).diag_embed() + torch.stack(betas, 1)[:, :-1].diag_embed(-1)).double()


def estimate_largest(
    multiply: Callable[[Tensor], Tensor], start: Tensor, most_steps: int, tolerance: float
) -> Tensor:
    """Each operator's largest eigenvalue, from below, once none grows by `tolerance`, relatively."""
    estimate = start.real.new_zeros(len(start)).double()
    for step, (_, alphas, betas) in enumerate(islice(lanczos(multiply, start), most_steps), 1):
        if step % STEPS_PER_LOOK == 0 or step == most_steps:
            matrices = tridiagonal(alphas, betas)
            top = torch.linalg.eigvalsh(matrices.nan_to_num(0, 0, 0))[:, -1]
            before, estimate = estimate, torch.where(matrices.isfinite().flatten(1).all(1), top, torch.inf)
            if (estimate <= before * (1 + tolerance)).all():
                break
    return estimate
