"""Results as strict JSON documents."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from certgsvd.analyses.gsvd.result import GSVD, AnchoredGSVD
from certgsvd.analyses.gsvd.spectra import Spectra, proved_slopes
from certgsvd.analyses.jacobians.result import Jacobian
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.core.graph.network import Network
from certgsvd.domains import diameter, in_words
from certgsvd.options import norm_key
from certgsvd.reporting.derivatives import DerivativeTable

# With more outputs than this, the matrix of margin constants is left to the Python API.
MOST_CLASSES = 100


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def listed(numbers: Tensor) -> list[Any]:
    return list(map(listed, numbers)) if numbers.ndim > 1 else list(map(finite, numbers.tolist()))


def records(columns: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _model(network: Network) -> dict[str, Any]:
    return {"model": network.name, "mean": network.mean, "std": network.std}


def _remarks(network: Network, notes: Iterable[str]) -> dict[str, Any]:
    return {"notes": list(notes), "assumptions": list(network.graph.assumptions)}


def of_bound(bound: LipschitzBound, limit: float | None = None) -> dict[str, Any]:
    blocks = [
        {
            "name": block.name,
            "op": block.op,
            "symbol": block.symbol_name,
            "bound": finite(block.bound),
            "bound_log10": finite(block.exact_bound.log10),
            "decades": block.decades,
        }
        for block in bound.blocks
    ]
    in_l2 = {
        "block_bound": finite(float(bound.block_bound)),
        "block_bound_log10": finite(bound.block_bound.log10),
        "formula": str(bound.formula),
        "definitions": {str(symbol): str(value) for symbol, value in bound.definitions.items()},
        "blocks": blocks,
        "output_constants": listed(bound.output_constants),
        "margin_constants": listed(bound.margin_constants)
        if bound.network.output_size <= MOST_CLASSES
        else None,
    }
    return {
        **_model(bound.network),
        "norm": norm_key(bound.norm),
        "upper": finite(bound.upper),
        "upper_log10": finite(bound.upper_log10),
        "lower": bound.lower,
        "method": bound.method,
        **({} if limit is None else {"max": limit, "verdict": bound.verdict(limit)}),
        "leaves": bound.leaves,
        **(in_l2 if bound.norm == 2 else dict.fromkeys(in_l2)),
        "domain": in_words(bound.domain),
        **_remarks(bound.network, bound.notes),
    }


def of_gsvd(svd: GSVD | AnchoredGSVD) -> dict[str, Any]:
    return {
        **_model(svd.network),
        "sigma": svd.sigma.tolist(),
        "sigma_witness": svd.sigma_witness.tolist(),
        "slack": svd.slack,
        "anchored": svd.anchored,
        "objective": svd.objective,
        "construction": svd.construction,
        "certified": svd.certified,
        "distortion": list(svd.distortion),
        "U": svd.U.tolist(),
        "domain": in_words(svd.domain),
        **_remarks(svd.network, svd.notes),
    }


def of_spectra(found: Spectra) -> dict[str, Any]:
    first, whole = found.gsvds[0][0], found.whole
    return {
        **_model(first.network),
        "anchored": True,
        "radii": listed(found.radii),
        "slopes": listed(found.slopes),
        "sigma_witness": listed(found.sigma_witness),
        "jacobian": listed(found.jacobian),
        "all_pairs": None if whole is None else listed(proved_slopes(whole)),
        "slack": first.slack,
        "objective": first.objective,
        **_remarks(first.network, found.notes),
    }


def of_radii(radii: Radii, min_certified: float | None = None) -> dict[str, Any]:
    columns = {
        "index": range(len(radii.radius)),
        "label": radii.label.tolist(),
        "predicted": radii.predicted.tolist(),
        "radius": listed(radii.radius),
        "attack_radius": listed(radii.attack_radius),
        "reached": radii.reached,
        "method": radii.method,
    }
    decision: dict[str, Any] = {}
    if radii.eps is not None:
        columns["status"] = radii.status(radii.eps)
        certified = radii.certified_accuracy(radii.eps)
        unbroken = radii.attacked_accuracy(radii.eps) if radii.attacked else None
        decision = {
            "eps": radii.eps,
            "eps_only": radii.eps_only,
            "certified_share": certified,
            "unbroken_share": unbroken,
            "certified_accuracy": certified if radii.labelled else None,
            "attacked_accuracy": unbroken if radii.labelled else None,
        }
        if min_certified is not None:
            decision |= {"min_certified": min_certified, "verdict": radii.verdict(radii.eps, min_certified)}
    return {
        **_model(radii.network),
        "norm": norm_key(radii.norm),
        "certified": radii.certified,
        "engine": str(radii.engine),
        "arithmetic": str(radii.arithmetic),
        "task": str(radii.rule.task),
        "threshold": radii.rule.threshold,
        "tolerance": radii.rule.tolerance,
        "rule": str(radii.rule),
        "labelled": radii.labelled,
        "classes": radii.classes,
        "accuracy": radii.accuracy if radii.labelled else None,
        "mean_radius": radii.mean_radius,
        **decision,
        "samples": records(columns),
        "domain": in_words(radii.domain),
        "domain_diameter": finite(diameter(radii.domain, radii.norm)),
        **_remarks(radii.network, radii.notes),
    }


def of_answer(answer: Answer) -> dict[str, Any]:
    found = answer.violation
    return {
        **_model(answer.network),
        "property": answer.claim.name,
        "verdict": answer.verdict,
        "counterexample": found.x.flatten().tolist() if found else None,
        "output": found.y.tolist() if found else None,
        "arithmetic": str(answer.arithmetic),
        "boxes": len(answer.claim.low),
        "clauses": len(answer.claim.clauses),
        "leaves": answer.leaves,
        "share": answer.share,
        "timed_out": answer.timed_out,
        "reason": answer.reason or None,
        "remedies": list(answer.remedies),
        **_remarks(answer.network, answer.notes),
    }


def of_ranges(ranges: Ranges) -> dict[str, Any]:
    return {
        **_model(ranges.network),
        **{name: listed(vars(ranges)[name]) for name in ("low", "high", "attained_low", "attained_high")},
        "gap": finite(ranges.gap),
        "arithmetic": str(ranges.arithmetic),
        "leaves": ranges.leaves,
        "domain": in_words(ranges.domain),
        **_remarks(ranges.network, ranges.notes),
    }


def of_jacobian(found: Jacobian, verdict: str | None = None) -> dict[str, Any]:
    return {
        **_model(found.network),
        **{name: listed(getattr(found, name)) for name in ("low", "high", "attained_low", "attained_high")},
        **({} if verdict is None else {"verdict": verdict}),
        "gap": finite(DerivativeTable.of(found).gap),
        "leaves": found.leaves,
        "domain": in_words(found.domain),
        **_remarks(found.network, found.notes),
    }
