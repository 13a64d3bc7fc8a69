from pathlib import Path
from typing import Annotated, Any

from typer import Option

import certgsvd
from certgsvd.cli.groups import Anchor, GSVDWork, Model, Reading, Shaping, Slack, Where
from certgsvd.cli.outputs import PICTURE, CertificatePath, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress
from certgsvd.options import DEFAULT_SLACK, Construction, Objective


def gsvd(
    model: Model,
    where: Where,
    reading: Reading,
    work: GSVDWork,
    progress: Progress,
    anchor: Anchor = None,
    slack: Slack = DEFAULT_SLACK,
    construction: Annotated[
        Construction, Option(help="gains is the paper's, and looser.")
    ] = Construction.ELLIPSOID,
    objective: Shaping = Objective.LARGEST,
    anchored: Annotated[
        bool,
        Option("--anchored", help="Bound only the pairs (x, x₀) of a bounded domain: no Lipschitz bound."),
    ] = False,
    plot: Annotated[
        Path | None, PICTURE, picture_option("Draw the spectrum and the input directions.")
    ] = None,
    output: CertificatePath = None,
) -> Outcome:
    """Decompose f(x) = f(x₀) + UΣv(x), with a lift v that keeps the distance to x₀."""
    from certgsvd.reporting import documents, terminal
    from certgsvd.reporting.advice import Tried

    if anchored and construction is Construction.GAINS:
        raise InputError("--anchored needs an ellipsoid, so it does not go with --construction gains")
    network = model.load()
    sample = reading.sample(anchor, network)
    options: dict[str, Any] = {"slack": slack, "objective": objective, "progress": progress, **vars(work)}
    options["domain"] = where.domain(network, reading)
    svd = (
        certgsvd.anchored_gsvd(network, sample, **options)
        if anchored
        else certgsvd.gsvd(network, sample, construction=construction, **options)
    )
    if plot:
        certgsvd.plot_gsvd(svd, plot)
    if output:
        svd.save(output)
    return Outcome(documents.of_gsvd(svd), terminal.of_gsvd(svd, Tried(work.effort)))
