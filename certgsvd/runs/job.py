"""One run's fixed choices, and the work on one chunk of its samples."""

import importlib.metadata
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, silent
from certgsvd.core.radii.centres import AtSamples
from certgsvd.core.radii.classifier import same
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED, CROWN, FORM, OPTIMISED, SPLITTING
from certgsvd.options import Effort, Engine
from certgsvd.runs.findings import Findings
from certgsvd.runs.workload import chunk_size
from certgsvd.search.attack.record import Record
from certgsvd.search.attack.rounds import attack
from certgsvd.search.radii.proofs import RadiusProof
from certgsvd.search.radii.search import ROUNDS, Search, shared_pass
from certgsvd.search.trees.engine import Limits


@dataclass(frozen=True, eq=False)
class Chunk:
    """`first` is the number, in the data set, of the chunk's first sample."""

    first: int
    x: Tensor
    labels: Tensor | None

    def copy(self) -> "Chunk":
        """No longer a view of the whole data set, which pickle would send along."""
        return Chunk(self.first, self.x.clone(), None if self.labels is None else self.labels.clone())


@dataclass(frozen=True, eq=False)
class Job:
    """With `eps_only`, samples are only decided at `eps`: no radius beyond it is looked for.

    `eps` is one number, or has one for each sample of the data set.
    `device_type` is that of the process that runs the chunks. `attack` is the attack's effort, or None for no
    attack. `routes` are those to try after the global constants, where the effort and the model allow them.
    `splitting` multiplies the work on branch and bound. With `seconds` for each sample, that goes by the
    clock.
    """

    network: Network
    query: Query
    effort: Effort
    engine: Engine
    eps: float | Tensor | None
    eps_only: bool
    seed: int
    device_type: str
    attack: Effort | None
    splitting: float = 1.0
    seconds: float | None = None
    routes: tuple[str, ...] = (FORM, CROWN, OPTIMISED, ANCHORED, SPLITTING)

    @property
    def choices(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("network", "query")}

    @property
    def identity(self) -> list[Any]:
        """All that a chunk's findings depend on besides its samples, for a digest."""
        query = self.query
        question = (
            query.norm,
            query.arithmetic,
            query.classifier.rule.model_dump(),
            vars(query.domain),
        )
        return [
            importlib.metadata.version("certgsvd"),
            graph_digest(self.network.graph),
            question,
            self.choices,
        ]

    def chunks(self, x: Tensor, labels: Tensor | None) -> list[Chunk]:
        size = chunk_size(self.query, self.effort, self.device_type, self.routes, self.splitting)
        return [
            Chunk(first, x[first : first + size], None if labels is None else labels[first : first + size])
            for first in range(0, len(x), size)
        ]

    def classified(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor, AtSamples | None]:
        """The samples, their labels, their predicted classes and any `shared_pass`, on the graph's device."""
        x, classifier = chunk.x.to(self.query.graph.device, torch.float64), self.query.classifier
        at = shared_pass(self.query, x)
        predicted = classifier.predict_from_logits(at.logits) if at else classifier.predict(x)
        return x, predicted if chunk.labels is None else chunk.labels.to(x.device), predicted, at

    @torch.no_grad()
    def run(self, chunk: Chunk, progress: Progress = silent) -> Findings:
        x, labels, predicted, at = self.classified(chunk)
        correct = same(labels, predicted).nonzero()[:, 0]
        radius, distance, points = x.new_zeros(len(x)), x.new_zeros(len(x)), x.clone()
        proofs: list[list[RadiusProof]] = [[] for _ in x]
        if len(correct):
            eps = self.eps[chunk.first + correct.cpu()] if isinstance(self.eps, Tensor) else self.eps
            search = Search(self.query, x[correct], labels[correct], eps, at and at[correct])
            points[correct], distance[correct] = self._work(search, chunk.first + correct, progress)
            radius[correct] = search.best.radii
            for row, sample in enumerate(correct.tolist()):
                proofs[sample] = [_on_cpu(proof) for proof in search.best.evidence(row)]
        if self.engine is Engine.NATIVE and ((radius >= distance) & (radius > 0)).any():
            raise AssertionError("an attack succeeded within a certified radius")
        return Findings(labels.cpu(), predicted.cpu(), radius.cpu(), distance.cpu(), points.cpu(), proofs)

    def _work(self, search: Search, numbers: Tensor, progress: Progress) -> tuple[Tensor, Tensor]:
        """Fill the search's best radii, and return the counterexamples with their distances."""
        query, started = self.query, time.monotonic()
        points, distances = search.x.clone(), search.ceiling
        record = Record(
            self.network,
            query.classifier,
            search.x,
            search.labels,
            query.norm,
            query.domain,
            points,
            distances,
        )
        native, higher = self.engine is Engine.NATIVE, self.effort.rungs[1:]

        def run_attack(samples: Tensor, effort: Effort) -> None:
            if self.attack and effort in self.attack.rungs and len(samples):
                task = self.network, query.classifier, search.x[samples], search.labels[samples]
                points[samples], distances[samples] = attack(
                    *task,
                    norm=query.norm,
                    domain=query.domain,
                    effort=effort,
                    seed=self.seed,
                    indices=numbers[samples],
                    earlier=(points[samples], distances[samples]),
                )

        def split(limits: Limits) -> None:
            search.by_splitting(record, limits, self.seed, lambda done: progress("splitting", done))

        progress("bounds", 0.0)
        if native:
            search.by_constants()
        if native and higher and FORM in self.routes:
            search.by_form(ROUNDS[higher[0]], beyond_eps=not self.eps_only)
        # Where the form leaves little to the costly routes, the attack decides more than CROWN does.
        bounds_first = self.eps_only and (ANCHORED in self.routes or FORM not in self.routes)
        if bounds_first:
            self._by_crown(search)
        run_attack(search.undecided if self.eps_only else torch.arange(len(numbers)).to(numbers), Effort.FAST)
        if not bounds_first:
            self._by_crown(search)
        # Each effort repeats the work of those below it exactly.
        for rung in higher:
            if native:
                self._costly_routes(search, rung, progress)
            run_attack(search.undecided, rung)
            if SPLITTING in self.routes:
                split(Limits(ROUNDS[rung].splitting_work * self.splitting))
        if self.seconds is not None:
            split(Limits(deadline=started + self.seconds * len(numbers)))
        return (points, distances) if self.attack else (search.x, torch.full_like(distances, math.inf))

    def _costly_routes(self, search: Search, rung: Effort, progress: Progress) -> None:
        plan, earlier = ROUNDS[rung], search.best.radii
        # Slopes decide a sample at less cost, but an ellipsoid mostly gives the larger radius.
        for route in (ANCHORED, OPTIMISED) if self.eps is None else (OPTIMISED, ANCHORED):
            if route == OPTIMISED and route in self.routes:
                progress("optimised slopes", 0.5)
                search.by_optimised_crown(plan, earlier)
            elif route in self.routes:
                search.by_ellipsoid(plan, self.seed, lambda done: progress("ellipsoids", done))
        if FORM in self.routes and rung is Effort.THOROUGH:
            search.by_form(plan, beyond_eps=self.eps is None)

    def _by_crown(self, search: Search) -> None:
        if self.engine is Engine.NATIVE:
            if CROWN in self.routes:
                search.by_crown(beyond_eps=not self.eps_only)
            return
        from certgsvd.search.auto_lirpa import AutoLirpa

        for optimised in (False,) if self.effort is Effort.FAST else (False, True):
            engine = AutoLirpa(self.query.graph, optimised)

            def bound(samples: Tensor, radii: Tensor, engine: AutoLirpa = engine) -> Tensor:
                return engine.margin_bounds(
                    self.query.region(search.x[samples], radii), search.best.specs[samples]
                )

            route = f"auto-lirpa crown{'-optimized' * optimised}"
            search.by_unchecked_bounds(
                route, bound, beyond_eps=not self.eps_only and not (optimised and self.eps is not None)
            )


def _on_cpu(proof: RadiusProof) -> RadiusProof:
    """A copy, since a view would keep its whole batch alive."""
    return replace(
        proof, decisions={key: value.to("cpu", copy=True) for key, value in proof.decisions.items()}
    )
