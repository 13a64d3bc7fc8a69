"""Estimated GSVDs and query-only attacks, as JSON and for a terminal."""

import math
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.blackbox.detector import Detection
from certgsvd.blackbox.estimation import EstimatedGSVD
from certgsvd.blackbox.query_attack import Attacks
from certgsvd.core.rigor.scalar import text_up
from certgsvd.domains import in_words
from certgsvd.reporting.documents import finite, listed, records
from certgsvd.reporting.terminal import first_rows, line, paragraphs, remarks

ASCENTS = {
    "gradients": "raised by gradient ascent",
    "queries": "raised by an ascent on queries",
    "none": "with no budget left for an ascent",
}


def estimate_document(svd: EstimatedGSVD, proved: GSVD | None, notes: Sequence[str]) -> dict[str, Any]:
    seen, gamma = svd.seen, svd.held_out_gamma
    return {
        "model": svd.name,
        "sigma": svd.sigma.tolist(),
        "slack": svd.slack,
        "construction": svd.construction,
        "certified": svd.certified,
        "distortion": list(svd.distortion),
        "order": svd.U.argmax(0).tolist(),
        "data_gains": seen.data_gains.tolist(),
        "gains": seen.gains.tolist(),
        "ascent": seen.ascent,
        "queries": seen.queries,
        "budget": seen.budget,
        "held_out": len(gamma),
        "violation_rate": svd.violation_rate,
        "least_gamma": finite(float(gamma.min())) if len(gamma) else None,
        "certified_sigma": None if proved is None else proved.sigma.tolist(),
        "notes": list(notes),
        "assumptions": list(svd.assumptions),
    }


def estimate_display(svd: EstimatedGSVD, proved: GSVD | None, notes: Sequence[str]) -> RenderableType:
    seen, order = svd.seen, svd.U.argmax(0)
    estimates = {"gain in data": seen.data_gains[order], "gain": seen.gains[order], "estimated σ": svd.sigma}
    columns = {
        "i": [str(rank + 1) for rank in range(len(order))],
        "output": list(map(str, order.tolist())),
        **{heading: [f"{value:.4g}" for value in values.tolist()] for heading, values in estimates.items()},
        **({} if proved is None else {"certified σ": [text_up(value, 4) for value in proved.sigma.tolist()]}),
    }
    summary = [
        line(f"{svd.name}: f(x) = f(x₀) + UΣv(x), estimated and NOT certified", "bold"),
        line(f"Gains from {seen.fitted:,} samples, {ASCENTS[seen.ascent]}."),
        line(f"It took {seen.queries:,} of the {seen.budget:,} queries allowed."),
        line(_held_out(svd)),
        line("Another input can still have γ < ε, or no lift at all.", "yellow"),
    ]
    about = ["The certified σ has its own U, and holds on the whole domain."] * (proved is not None)
    rows = list(zip(*columns.values(), strict=True))
    return paragraphs(summary, first_rows(list(columns), rows), remarks([*about, *notes], svd.assumptions))


def _held_out(svd: EstimatedGSVD) -> str:
    gamma = svd.held_out_gamma
    if not len(gamma):
        return "No samples were held out, so the estimate is untested."
    return (
        f"γ < ε = {svd.slack} on {int((gamma < svd.slack).sum()):,} of {len(gamma):,} held-out samples; "
        f"the least γ is {float(gamma.min()):.4g}."
    )


def attack_document(attacks: Attacks, detection: Detection | None, notes: Sequence[str]) -> dict[str, Any]:
    columns = {
        "index": range(len(attacks.label)),
        "label": attacks.label.tolist(),
        "predicted": attacks.predicted.tolist(),
        "status": attacks.status,
        "new_class": [
            new if status == "falsified" else None
            for new, status in zip(attacks.new_class.tolist(), attacks.status, strict=True)
        ],
        "distance": listed(attacks.distance),
        "queries": attacks.queries.tolist(),
    }
    return {
        "model": attacks.name,
        "guided": attacks.row_space is not None,
        "success_rate": finite(attacks.success_rate),
        "median_distance": finite(attacks.median_distance),
        "mean_queries": finite(attacks.mean_queries),
        "queries": int(attacks.queries.sum()),
        "budget": attacks.budget,
        "rank": attacks.row_space and attacks.row_space.rank,
        "detector": detection
        and {"auc": detection.lift.auc, "margin_auc": detection.margin.auc, "queries": detection.queries},
        "samples": records(columns),
        "domain": in_words(attacks.domain),
        "notes": list(notes),
        "assumptions": list(attacks.assumptions),
    }


def attack_display(attacks: Attacks, detection: Detection | None, notes: Sequence[str]) -> RenderableType:
    found, attacked, count = attacks.found, int(attacks.attacked.sum()), len(attacks.label)
    summary = [
        line(f"{attacks.name}: the attack changes the class of {len(found)} of {attacked} samples", "bold"),
        *[line(f"{count - attacked} more are misclassified already.")] * (attacked < count),
        *map(line, _costs(attacks) if attacked else ()),
    ]
    rows = [
        (
            str(i),
            f"{int(attacks.label[i])} → {int(attacks.new_class[i])}",
            text_up(float(attacks.distance[i]), 4),
            f"{int(attacks.queries[i]):,}",
        )
        for i in found[attacks.distance[found].argsort(stable=True)].tolist()
    ]
    return paragraphs(
        summary,
        first_rows(("Nearest", "class", "distance", "queries"), rows),
        [line(_detected(detection))] if detection else [],
        remarks(notes, attacks.assumptions),
    )


def _costs(attacks: Attacks) -> list[str]:
    median, space = attacks.median_distance, attacks.row_space
    sentences = [
        f"On {in_words(attacks.domain)}, the median L2 distance is {median:.4g}."
        if math.isfinite(median)
        else "It fails on half of the samples or more, so there is no median distance.",
        f"A sample took {attacks.mean_queries:,.0f} queries on average, of the {attacks.budget:,} allowed.",
    ]
    if space:
        sentences.append(f"The row space has {space.rank} directions, from {len(space.coverages)} Jacobians.")
    if "unknown" in attacks.status:
        sentences.append("A failure proves nothing: certgsvd radius does.")
    return sentences


def _detected(detection: Detection) -> str:
    return (
        f"The lift's score tells counterexamples from clean inputs with AUC {detection.lift.auc:.2f}. "
        f"The gap between the top two classes, as a baseline, has AUC {detection.margin.auc:.2f}. "
        f"This test took {detection.queries:,} queries of its own."
    )
