"""Matrices proved to lie above a Gram matrix or a rounded product (lemma `covered-errors`)."""

from torch import Tensor

from certgsvd.core.rigor.definite import add_to_diagonal_, cover, diagonal, mirrored
from certgsvd.core.rigor.rounding import gamma, inflate

# In (A + E)(A + E)ᵀ ⪯ (1 + t)·AAᵀ + (1 + 1/t)·EEᵀ, the t.
CROSS_TERM = 2.0**-28


def gram_above(factor: Tensor, errors: Tensor) -> Tensor:
    """S ⪰ GGᵀ, as (m, m), for every G with rows ‖Gᵢ − factorᵢ‖₂ ≤ errorsᵢ. `factor` is (m, n)."""
    rows, terms = factor.shape
    gram = mirrored(factor @ factor.T).mul_(1 + CROSS_TERM)
    rounding = cover(diagonal(gram), gamma(2 * terms + 4), rows)
    moved = cover(inflate(errors.square(), 1), 1 + 1 / CROSS_TERM, rows)
    return add_to_diagonal_(gram, inflate(rounding + moved, 1))
