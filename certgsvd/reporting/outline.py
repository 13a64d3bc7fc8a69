"""What a report says, apart from its format. Every string is plain text, which each format escapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from certgsvd.reporting.advice import Advice

STORED_CLAIMS = (
    "This report shows stored claims: making it proved nothing again. Each section gives the command "
    "that proves its claim, with the model in place of MODEL. Upper bounds are rounded up, radii down."
)


@dataclass(frozen=True)
class Table:
    """The first `text_columns` hold words, the rest numbers."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 0
    caption: str = ""


@dataclass(frozen=True)
class Series:
    """`colour` counts through a palette. Unless `joined`, only the points are drawn."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    colour: int
    dashed: bool = False
    joined: bool = True


@dataclass(frozen=True)
class Plot:
    """For the kinds layers and ranks, y is a log10. For accuracy, it is a share that holds up to x.

    A heat map has no series, but `cells` (2, rows, columns), lower and upper ends, and names its columns in
    `layers`. Intervals have four rising ends in each row of `cells`, and their series only name the outer
    and the inner pair.
    """

    kind: Literal["layers", "ranks", "accuracy", "heat", "intervals", "points"]
    title: str
    caption: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    layers: Sequence[str] = ()
    eps: float | None = None
    cells: Tensor | None = None


@dataclass(frozen=True)
class Exhibit:
    """A sample that is an image, as (height, width, channels), and the attack on it if one was found.

    If `signed`, the image is a difference of inputs.
    """

    title: str
    caption: str
    sample: Tensor
    counterexample: Tensor | None
    signed: bool = False


@dataclass(frozen=True)
class Figure:
    """A headline number."""

    label: str
    value: str
    remark: str


@dataclass(frozen=True)
class Section:
    title: str
    claim: str = ""
    figures: Sequence[Figure] = ()
    advice: Advice | None = None
    notes: Sequence[str] = ()
    plot: Plot | None = None
    table: Table | None = None
    formula: str = ""
    exhibits: Sequence[Exhibit] = ()
    exhibits_title: str = ""
    exhibits_caption: str = ""
    command: str = ""


@dataclass(frozen=True)
class Chapter:
    title: str
    summary: str
    sections: Sequence[Section]
    assumptions: Sequence[str] = ()
