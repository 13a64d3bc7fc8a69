"""Bias and pullbacks, for programs and for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType

from certgsvd.reporting.documents import finite, listed
from certgsvd.reporting.terminal import line, table
from certgsvd.reporting.text import ROWS_SHOWN
from certgsvd.svdnet.bias import Bias
from certgsvd.svdnet.pullbacks import Pullbacks

CLASSES_SHOWN = 30
TIE = 1.01


def bias_document(bias: Bias, model: str, certified: bool, labelled: bool) -> dict[str, Any]:
    return {
        "model": model,
        "decomposition": "certified" if certified else "svdnet",
        "grouped_by": "label" if labelled else "prediction",
        "sigma": listed(bias.sigma),
        "effective_rank": bias.effective_rank,
        "sigma_ratio": finite(bias.sigma_ratio),
        "classes": [
            {"class": label, "count": count, "null_share": null, "leading_share": leading}
            for label, count, null, leading in _classes(bias)
        ],
        "left_out": bias.left_out,
    }


def bias_display(bias: Bias, model: str, certified: bool, labelled: bool) -> RenderableType:
    spectrum = ", ".join(f"{value:.4g}" for value in bias.sigma[:ROWS_SHOWN].tolist())
    rows = [
        (str(label), str(count), f"{null:.2%}", f"{leading:.2%}")
        for label, count, null, leading in _classes(bias)
    ]
    rank = f"effective rank {bias.effective_rank:.2f} of {len(bias.sigma)}"
    notes = {
        f"… and {len(rows) - CLASSES_SHOWN} more classes (see --json)": len(rows) > CLASSES_SHOWN,
        f"Samples left out, because they are the anchor: {bias.left_out}.": bias.left_out > 0,
        "σ₁ and σ₂ nearly tie, so the leading direction is arbitrary in their plane.": bias.sigma_ratio < TIE,
        "σ is a proved bound on the steepest slopes, so most energy lies in the null space.": certified,
    }
    return Group(
        line(f"{model}: {rank}, σ₁/σ₂ = {bias.sigma_ratio:.4g}", "bold"),
        line(f"σ = {spectrum}{', …' * (len(bias.sigma) > ROWS_SHOWN)}"),
        "",
        line("Each class's mean share of the energy ‖v‖², measured on these samples:"),
        table(
            ("class" if labelled else "largest output", "samples", "null space", "leading direction"),
            rows[:CLASSES_SHOWN],
        ),
        *(line(note) for note, applies in notes.items() if applies),
    )


def _classes(bias: Bias) -> list[tuple[int, int, float, float]]:
    columns = bias.classes, bias.count, bias.null_share, bias.leading_share
    return list(zip(*(column.tolist() for column in columns), strict=True))


def pullback_document(
    grid: Pullbacks, model: str, starts: Sequence[int], ends: Sequence[int] | None
) -> dict[str, Any]:
    return {
        "model": model,
        "samples": list(starts),
        "towards": None if ends is None else list(ends),
        "error": listed(grid.error),
        "relative_error": listed(grid.relative_error),
    }


def pullback_display(
    grid: Pullbacks, model: str, starts: Sequence[int], ends: Sequence[int] | None
) -> RenderableType:
    names = map(str, starts) if ends is None else map("{} → {}".format, starts, ends)
    errors = grid.relative_error
    rows = [
        (name, *(f"{float(value):.1%}" for value in (row.min(), row.median(), row.max())))
        for name, row in zip(names, errors, strict=True)
    ]
    kind = "null-space samples" if ends is None else "interpolated inputs"
    return Group(
        line(f"{model}: {errors.numel()} {kind}, median output error {errors.median():.1%}", "bold"),
        line("The error is ‖f(x) − target‖/‖target − f(x₀)‖, measured on each decoded x."),
        "",
        table(("sample", "least", "median", "largest"), rows, text_columns=1),
    )
