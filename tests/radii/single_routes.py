"""Runs one route with no help from the others."""

import torch

from certgsvd.core.crown.propagation import margin_bounds
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.options import silent
from certgsvd.core.radii.query import Constants, Query
from certgsvd.core.radii.routes import (
    ANCHORED,
    CONSTANTS,
    CROWN,
    FORM,
    OPTIMISED,
    SPLITTING,
    obligation_of,
    proved_radii,
)
from certgsvd.options import Effort, Method
from certgsvd.search.crown.recording import Recording
from certgsvd.search.crown.slopes import optimise_slopes
from certgsvd.search.ellipsoids.matrices import affordable_matrices
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.radii.anchored import Relaxed, proof_of
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.form_iteration import Iteration
from certgsvd.search.radii.proofs import RadiusProof, batched, rows_of
from certgsvd.search.trees.engine import Limits, decide
from tests.crown.passes import refiner_of
from tests.nets import classifier_of


def query_of(network, norm, arithmetic="float32", domain=EVERYWHERE, method=Method.BLOCKS):
    classifier = classifier_of(network.graph, arithmetic)
    constants = Constants.of(
        classifier.graph,
        affordable_matrices(classifier.graph),
        lambda units: upper_bound(classifier.graph, units, {}, method, Effort.FAST, 0, silent)[0],
    )
    return Query(classifier, norm, domain.fitted(network.input_shape), constants)


def proved_by_norms(query, x, labels, radii):
    """By the constants, with the decision `norms`."""
    proofs = rows_of(CONSTANTS, radii, {"norms": torch.ones(len(x), dtype=torch.uint8)}, None)
    return proved_by(query, x, labels, [[proof] for proof in proofs])


def proofs_at(query, route, x, labels, radii):
    """A proof of that route for each sample, which refines every range that matters."""
    if route == ANCHORED:
        return [_anchored(query, *case) for case in zip(x, labels, radii.tolist(), strict=True)]
    if route == SPLITTING:
        return [_tree(query, *case) for case in zip(x, labels, radii.tolist(), strict=True)]
    if route == CONSTANTS:
        return rows_of(route, radii, {}, None)
    problem, specs = query.problem(x, radii, with_balls=route == OPTIMISED), query.classifier.margins(labels)
    refiner = refiner_of(query.graph)
    slopes = (
        optimise_slopes(problem, specs, refiner, steps=3, least=query.least_margins(labels))[0]
        if route == OPTIMISED
        else {}
    )
    decisions = {f"slopes/{key}": value for key, value in slopes.items()}
    recording = Recording(problem.graph, refiner)
    margin_bounds(problem, specs, recording.refiner, slopes)
    return rows_of(route, radii, {"refined": recording.marks, **decisions}, refiner.lookback)


def _tree(query, x, label, radius):
    """The search's tree, where the attack is not heeded. Without one, a proof that gives nothing."""
    obligation = obligation_of(query, x[None], label[None], radius)
    trees = decide(obligation, lambda points, _: [None] * len(points), Limits(work=3e8)).trees
    if not trees:
        return RadiusProof(CROWN, 0.0)
    return RadiusProof(SPLITTING, radius, {f"tree/{key}": value for key, value in trees[0].items()})


def _anchored(query, x, label, radius):
    """With no search: a multiple of the trace is always accepted."""
    problem, used = Relaxed(query, x, radius), {}

    def propose(sector):
        trace = float(problem.reaches[sector.key].square().sum()) + 1e-12
        used[sector.key] = (1.5 * trace * sector.radius.clamp(min=2.0**-40).expand(sector.groups)).float()
        return [used[sector.key]]

    problem.radii(query.classifier.margins(label[None])[0], query.least_margins(label[None])[0], propose)
    return proof_of(problem, used)


def proved_by(query, x, labels, proofs):
    """From a list of proofs for each sample."""
    return proved_radii(query, x, labels, batched(proofs))


def form_proofs(query, x, labels, radii):
    """For each sample, a proof against each of its rivals."""
    best, found = BestRadii(query, x, labels), []
    for rival in range(query.classifier.margin_count):
        task = best.specs[:, rival], best.room[:, rival], best.by_constants[:, rival]
        decisions, _ = Iteration(query, x, *task).run(60)
        found.append(rows_of(FORM, radii, {**decisions, "rival": torch.full((len(x),), rival)}, None))
    return list(zip(*found, strict=True))


def proved_at(query, route, x, labels, radii):
    if route == FORM:
        return proved_by(query, x, labels, form_proofs(query, x, labels, radii))
    return proved_by(query, x, labels, [[proof] for proof in proofs_at(query, route, x, labels, radii)])


def best_radii(query, route, x, labels, ceiling, steps=8):
    """The route's best radii below the ceiling, by bisection."""
    low, high = x.new_zeros(len(x)), torch.as_tensor(ceiling, dtype=torch.float64).expand(len(x))
    if route in (CONSTANTS, FORM):
        return proved_at(query, route, x, labels, high)
    if route == OPTIMISED:
        # Searching for slopes is slow, so they are tried at three radii only.
        plain = best_radii(query, CROWN, x, labels, high, steps)
        tried = torch.cat([0.9 * plain, plain, 1.1 * plain])
        return proved_at(query, route, torch.cat([x] * 3), torch.cat([labels] * 3), tried).view(3, -1).amax(0)
    for _ in range(steps):
        middle = (low + high) / 2
        proved = proved_at(query, route, x, labels, middle)
        low, high = low.maximum(proved), torch.where(proved >= middle, high, middle)
    return low
