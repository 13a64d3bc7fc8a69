"""Refuses requirements that would hold for a reason other than the model's merit."""

from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.domains import diameter, in_words


def require_labels(labels: object, waiver: str) -> None:
    """`waiver` is how this caller's user asks for stability alone."""
    if labels is None:
        raise InputError(
            "the samples have no labels, so a model that always gives the same answer would pass; "
            f"give their labels, or ask only for stable predictions with {waiver}"
        )


def require_two_points(domain: Domain) -> None:
    """For a limit on the Lipschitz constant over a fitted domain."""
    if not diameter(domain, 2) or (domain.free is not None and not domain.free.any()):
        raise InputError("the domain is a single point, on which every model would pass; widen it")


def require_room(radius: float, domain: Domain, norm: float) -> None:
    """Within a fitted domain, every radius past its diameter is as easy to prove as that."""
    if radius > (across := diameter(domain, norm)):
        raise InputError(
            f"a radius of {radius} is required, but the domain, {in_words(domain)}, is only {across:.6g} "
            f"across, and inputs outside it are not examined; widen the domain, or require {across:.6g} "
            "or less"
        )
