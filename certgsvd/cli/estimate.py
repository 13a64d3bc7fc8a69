from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Anchor, Data, GSVDWork, Model, Reading, Where
from certgsvd.cli.outputs import PICTURE, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress
from certgsvd.options import ASCENT_QUERIES, DEFAULT_HELD_OUT, DEFAULT_SLACK

if TYPE_CHECKING:
    from certgsvd.core.graph.network import Network
    from certgsvd.frontends.bare import BareModel


@dataclass(frozen=True)
class Search:
    slack: Annotated[float, Option(metavar="EPS", help="What γ should stay above.")] = DEFAULT_SLACK
    queries: Annotated[
        int | None,
        Option(
            metavar="N", help=f"Evaluate at most N inputs. Default: the data and {ASCENT_QUERIES:,} more."
        ),
    ] = None
    gradients: Annotated[bool, Option(help="Use gradients where the model has them.")] = True
    held_out: Annotated[float, Option(metavar="SHARE", help="Of the samples, to test the estimate on.")] = (
        DEFAULT_HELD_OUT
    )


def estimate(
    model: Model,
    data: Data,
    search: Search,
    where: Where,
    reading: Reading,
    work: GSVDWork,
    progress: Progress,
    anchor: Anchor = None,
    compare: Annotated[
        bool, Option(help="Also build the certified GSVD, at --effort, if there is one.")
    ] = True,
    plot: Annotated[Path | None, PICTURE, picture_option("Draw the spectra.")] = None,
) -> Outcome:
    """Estimate the GSVD from data and queries, also of a model that cannot be traced. Not certified."""
    from certgsvd.reporting import black_box

    function, obstacle = _load(model)
    samples, domain = data.read(function, reading), where.domain(function, reading)
    centre = reading.sample(anchor, function)
    svd = certgsvd.estimate(
        function, samples.x, centre, **vars(search), domain=domain, seed=work.seed, progress=progress
    )
    proved = None
    if compare and isinstance(function, certgsvd.Network):
        try:
            proved = certgsvd.gsvd(
                function,
                svd.anchor,
                slack=svd.slack,
                witnesses=False,
                domain=domain,
                **vars(work),
                progress=progress,
            )
        except InputError as error:
            obstacle = str(error)
    if plot:
        certgsvd.plot_spectra(svd, plot, proved)
    notes = [f"No certified GSVD to compare with: {obstacle}."] if compare and obstacle else []
    return Outcome(
        black_box.estimate_document(svd, proved, notes), black_box.estimate_display(svd, proved, notes)
    )


def _load(model: Model) -> "tuple[Network | BareModel, str | None]":
    """The imported network, which has gradients and a certified GSVD; else the bare model, and why."""
    try:
        return model.load(), None
    except InputError as error:
        return model.load_bare(), str(error)
