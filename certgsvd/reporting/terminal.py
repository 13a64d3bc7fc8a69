"""Results for a person at a terminal."""

import math
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from certgsvd.bounds.result import LipschitzBound
from certgsvd.decomposition.certified import GSVD
from certgsvd.reporting.text import printable
from certgsvd.rigor.scalar import text_down, text_up

ROWS_SHOWN = 10
FORMULA_SHOWN = 600


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 0) -> Table:
    """The first `text_columns` hold words, the rest numbers."""
    grid = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if column < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(line, row))
    return grid


def of_bound(bound: LipschitzBound, limit: float | None = None) -> RenderableType:
    lower, upper, where = text_down(bound.lower), bound.exact_upper, bound.domain.description
    costly = sorted((block for block in bound.blocks if block.bound != 1), key=lambda block: -block.decades)
    rows = [(block.name, block.op, str(block.exact_bound), f"{block.decades:+.2f}") for block in costly]
    formula = textwrap.shorten(str(bound.block_formula), FORMULA_SHOWN, placeholder=" … (see --json)")
    parts: list[RenderableType] = [
        line(f"{bound.network.name}: {lower} ≤ L2 Lipschitz constant ≤ {upper}", "bold"),
        line(f"On {where}, the output moves at most {upper} times as far as the input ({bound.method})."),
        line(f"A stored pair of inputs moves it {lower} times as far."),
        "",
        line(f"Block rules give {bound.block_bound} = {formula}"),
        table(("Costliest blocks", "op", "bound", "decades"), rows[:ROWS_SHOWN], text_columns=2),
        *map(line, bound.notes),
        *_assumptions(bound.assumptions),
    ]
    if limit is not None:
        verdict = bound.verdict(limit)
        parts += ["", line(f"--max {limit}: {verdict}", "green" if verdict == "proved" else "red")]
    return Group(*parts)


def of_gsvd(svd: GSVD) -> RenderableType:
    low, high = svd.distortion
    sigma, lifted = svd.sigma.tolist(), len(svd.sigma) + math.prod(svd.anchor.shape)
    rows = [
        (str(rank + 1), text_up(value), str(int(svd.U[:, rank].abs().argmax())))
        for rank, value in enumerate(sigma[:ROWS_SHOWN])
    ]
    return Group(
        line(
            f"{svd.network.name}: f(x) = f(x₀) + UΣv(x), certified ({svd.construction} construction)", "bold"
        ),
        line(
            f"On {svd.domain.description}, v has {lifted} entries, is injective, and has ‖v(x)‖ = ‖x − x₀‖."
        ),
        line(f"At slack {svd.slack} it scales other distances by {text_down(low)} to {text_up(high)}."),
        "",
        table(("i", "σ", "mostly output"), rows),
        *(
            [line(f"… and {len(sigma) - ROWS_SHOWN} more, down to {text_up(sigma[-1])}")]
            * (len(sigma) > ROWS_SHOWN)
        ),
        *map(line, svd.notes),
        *_assumptions(svd.network.graph.assumptions),
    )


def _assumptions(sentences: Sequence[str]) -> list[Text]:
    return [line(f"Assumed: {sentence}", "yellow") for sentence in sentences]
