"""Forms with chosen sections, and decisions for the form's route that no search would make."""

import torch

from certgsvd.core.ellipsoids.check import Evidence, check_section, conclude
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.graph import ops
from certgsvd.core.options import silent
from certgsvd.core.radii.query import Constants
from certgsvd.search.ellipsoids.ascent import Ascent
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.prover import checked


def short_attempt(relaxation, steps):
    """Proved multipliers after so many steps of the search."""
    ascent = Ascent(relaxation.graph, 6, torch.float64, 0)
    for _ in range(steps):
        ascent.step()
    found = ascent.multipliers()
    return checked(relaxation, found, ascent.excess(found, 12, 1e-2), ascent.gain, silent)


def constants_with(graph, sections, steps=4):
    """With exactly those sections, even where block rules are better."""
    units, multipliers = block_bounds(graph, {}), {}
    for section in sections:
        if (relaxation := relax(graph, section, {})).graph.nonlinear:
            multipliers |= short_attempt(relaxation, steps).multipliers
    evidence = Evidence(tuple(sections), multipliers)
    found = {section: check_section(relax(graph, section, {}), evidence.proposals) for section in sections}
    return Constants(graph, units, conclude(graph, units, found, evidence))


def perturbed(graph, decisions, size):
    """Each decision moved by about that share of its range. Every activation gets shares."""
    decisions = dict(decisions)
    for index in graph.nonlinear:
        if isinstance(graph.nodes[index].op, ops.Activation) and size > 0.1:
            decisions.setdefault(f"shares/{index}", torch.full_like(decisions[f"slopes/{index}"], 64))

    def moved(key, value):
        noise = size * torch.randn(value.shape)
        if value.dtype == torch.int8:
            return (value + 127 * noise).round().clamp(-128, 127).to(torch.int8)
        return value * noise.exp() if key == "scale" else value + noise * value.abs().mean()

    return {key: value if key == "rival" else moved(key, value) for key, value in decisions.items()}
