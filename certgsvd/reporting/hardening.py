"""A model before and after `harden`, for a terminal and as JSON."""

from pathlib import Path
from typing import Any

from rich.console import RenderableType

from certgsvd.core.options import Task
from certgsvd.core.rigor.scalar import text_down
from certgsvd.domains import in_words
from certgsvd.reporting.advice import UNRECORDED, Advice, Tried
from certgsvd.reporting.documents import finite
from certgsvd.reporting.scope import Scope, units
from certgsvd.reporting.terminal import line, paragraphs, remarks, table, verdict_line
from certgsvd.reporting.text import counted, percent
from certgsvd.training.hardening import Assessment, Hardened


def as_document(result: Hardened, path: Path) -> dict[str, Any]:
    bound, limit = result.after.bound, result.limit
    return {
        "model": bound.network.name,
        "weights": str(path),
        "task": str(result.task),
        "eps": result.eps,
        "max": limit,
        "verdict": None if limit is None else bound.verdict(limit),
        "epochs": result.epochs,
        "held_out": result.held_out,
        "labelled": result.labelled,
        "before": _figures(result, result.before),
        "after": _figures(result, result.after),
        "domain": in_words(bound.domain),
        "arithmetic": result.after.radii and str(result.after.radii.arithmetic),
        "notes": _notes(result),
        "assumptions": list(bound.assumptions),
    }


def for_terminal(result: Hardened, path: Path | None, tried: Tried = UNRECORDED) -> RenderableType:
    bound, radii = result.after.bound, result.after.radii
    before, after = _cells(result, result.before), _cells(result, result.after)
    verdict = None if result.limit is None else bound.verdict(result.limit)
    remedies = ["more --epochs", "another --learning-rate", *tried.more_effort * (verdict != "refuted")]
    return paragraphs(
        [
            line(f"{bound.network.name}: trained for {counted(result.epochs, 'epoch')}", "bold"),
            *[line(f"The weights are in {path}.")] * (path is not None),
        ],
        [
            table(
                (f"On {counted(result.held_out, 'held-out sample')}", "before", "after"),
                [(name, before[name], after[name]) for name in after],
                text_columns=1,
            )
        ],
        [
            line(f"The constant is for {in_words(bound.domain)}, in exact arithmetic."),
            *map(line, Scope.of(radii).sentences(()) if radii else ()),
        ],
        remarks([*units(bound.network.mean, bound.network.std), *_notes(result)], bound.assumptions),
        [line(Advice("", remedies).remedy)] * (verdict not in (None, "proved")),
        [verdict_line(f"--max {result.limit}", verdict)] if verdict else [],
    )


def _figures(result: Hardened, own: Assessment) -> dict[str, Any]:
    figures = {"rmse" if result.task is Task.REGRESSION else "accuracy": finite(own.score)}
    if own.radii and result.eps:
        figures["certified_accuracy"] = own.radii.certified_accuracy(result.eps)
    return figures | {
        "upper": finite(own.bound.upper),
        "upper_log10": finite(own.bound.upper_log10),
        "lower": own.bound.lower,
        "estimate": finite(own.estimate),
    }


def _cells(result: Hardened, own: Assessment) -> dict[str, str]:
    def share(value: float) -> str:
        return percent(round(value * result.held_out), result.held_out)

    if result.task is Task.REGRESSION:
        cells = {"Root mean squared error": f"{own.score:.4g}"}
    else:
        cells = {"Accuracy": share(own.score)}
    if own.radii and result.eps:
        cells[f"Certified at L2 radius {result.eps}"] = share(own.radii.certified_accuracy(result.eps))
    return cells | {
        "L2 Lipschitz bound, proved": str(own.bound.exact_upper),
        "Steepest slope found": text_down(own.bound.lower),
        "Training's estimate, not proved": f"{own.estimate:.6g}",
    }


def _notes(result: Hardened) -> list[str]:
    said = {
        "These radii rest on the global bound alone. certgsvd radius may certify more.": result.eps,
        "The bound held already, so the weights are unchanged.": not result.epochs,
        "The data has no labels, so the original model's predictions stand in for them.": not result.labelled,
        "The held-out samples were drawn from the data, and this run did not train on them. If an earlier "
        "one did, give others with --held-out.": result.set_aside,
        f"Training left out {counted(result.left_out, 'sample that equals', 'samples that equal')} a "
        "held-out one.": result.left_out,
    }
    return [sentence for sentence, applies in said.items() if applies]
