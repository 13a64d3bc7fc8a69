"""Radii by CROWN: estimated in float32, and then checked once in float64."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import margin_bounds
from certgsvd.core.radii.routes import OPTIMISED
from certgsvd.search.crown import refining
from certgsvd.search.crown.estimates import estimated_margins, in_float32
from certgsvd.search.crown.recording import Recording
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.bisection import TOLERANCE, largest_radii
from certgsvd.search.radii.proofs import rows_of

# The check is made this much below the estimated radius. If it fails, it goes on with this tolerance.
CAUTION, RETRY_TOLERANCE = 1.0002, 1.003
# float32 cannot resolve a ball that is smaller than this share of its centre.
LEAST_RELATIVE_RADIUS = 1e-5


@dataclass(frozen=True)
class Crown:
    """One route, with fixed slopes, for some of the samples of `best`. It records what it proves there."""

    best: BestRadii
    samples: Tensor
    route: str
    slopes: Mapping[str, Tensor] = field(default_factory=dict)

    def check(self, rows: Tensor, radii: Tensor) -> Tensor:
        """Run the checking pass for those rows of `samples`, and return its loss."""
        best, samples, slopes = self.best, self.samples[rows], self._slopes(rows)
        problem = best.query.problem(best.x[samples], radii, with_balls=self.route == OPTIMISED)
        recording = Recording(problem.graph, refiner := refining.within_budget(problem.graph))
        margins = margin_bounds(problem, best.specs[samples], recording.refiner, slopes)
        decisions = {"refined": recording.marks, **{f"slopes/{key}": value for key, value in slopes.items()}}
        return best.record_margins(samples, rows_of(self.route, radii, decisions, refiner.lookback), margins)

    def widen(self, start: Tensor, ceiling: Tensor) -> None:
        """Find about the largest radius that the route proves below each ceiling."""
        best, samples = self.best, self.samples
        floor, x = best.radii[samples], best.x[samples]
        exact = best.query.problem(x, torch.zeros_like(floor), with_balls=self.route == OPTIMISED)
        light, resolved = in_float32(exact, best.specs[samples], best.least[samples])

        def estimate(rows: Tensor, radii: Tensor) -> Tensor:
            problem = replace(light[rows], region=replace(light.region[rows], radii=radii.float()))
            margins = estimated_margins(problem, best.specs[samples[rows]], self._slopes(rows))
            return best.loss(samples[rows], radii, margins)

        hoped = largest_radii(estimate, start, floor, ceiling.where(resolved, 0))
        least = LEAST_RELATIVE_RADIUS * x.flatten(1).abs().amax(1)
        trusted = resolved & (hoped.maximum(floor) > least)
        failed = torch.zeros_like(trusted)
        if len(rows := (trusted & (hoped > 0)).nonzero()[:, 0]):
            failed[rows] = ~(self.check(rows, hoped[rows] / CAUTION) < 1)
        below = (hoped / CAUTION).where(failed, 0)
        largest_radii(self.check, below / RETRY_TOLERANCE**0.99, floor, below, RETRY_TOLERANCE)
        largest_radii(self.check, hoped.where(hoped > 0, start), floor, ceiling.where(~trusted, 0), TOLERANCE)

    def _slopes(self, rows: Tensor) -> dict[str, Tensor]:
        chosen = rows.cpu()
        return {key: value[chosen] for key, value in self.slopes.items()}
