"""An estimate of a largest eigenvalue. It proves nothing: it says where a proof should aim."""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS_PER_LOOK = 8


def estimate_largest(
    multiply: Callable[[Tensor], Tensor], start: Tensor, most_steps: int, tolerance: float
) -> Tensor:
    """The largest eigenvalue of each of a batch of Hermitian operators, from below.

    `start` is (batch, n). The steps stop once no estimate grows by `tolerance`, relatively.
    Lost orthogonality only repeats eigenvalues, so no basis is kept.
    """
    vector, previous = start / start.norm(dim=1, keepdim=True), torch.zeros_like(start)
    diagonals, neighbours = [], [start.real.new_zeros(len(start))]
    estimate = neighbours[0].double()
    for step in range(1, most_steps + 1):
        image = multiply(vector) - neighbours[-1][:, None] * previous
        diagonals.append(torch.linalg.vecdot(vector, image).real)
        image = image - diagonals[-1][:, None] * vector
        neighbours.append(image.norm(dim=1))
        previous, vector = vector, image / neighbours[-1][:, None].clamp(min=torch.finfo(image.dtype).tiny)
        if step % STEPS_PER_LOOK == 0 or step == most_steps:
            below = torch.stack(neighbours[1:], 1)[:, :-1]
            tridiagonal = torch.stack(diagonals, 1).diag_embed() + below.diag_embed(-1)
            known = tridiagonal.isfinite().flatten(1).all(1)
            top = torch.linalg.eigvalsh(tridiagonal.double().nan_to_num(0, 0, 0))[:, -1]
            before, estimate = estimate, torch.where(known, top, torch.inf)
            if (estimate <= before * (1 + tolerance)).all():
                break
    return estimate
