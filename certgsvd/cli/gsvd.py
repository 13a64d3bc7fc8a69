from pathlib import Path
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import CertificatePath, Model, Reading, Where, Work
from certgsvd.cli.running import Outcome
from certgsvd.options import DEFAULT_SLACK, Construction, Progress


def gsvd(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    anchor: Annotated[
        Path | None, Option(help="A file with the one sample x₀. Default: the domain's middle.")
    ] = None,
    slack: Annotated[float, Option(metavar="EPS", help="Trades σ against distortion.")] = DEFAULT_SLACK,
    construction: Annotated[
        Construction, Option(help="gains is the paper's, and looser.")
    ] = Construction.ELLIPSOID,
    output: CertificatePath = None,
) -> Outcome:
    """Decompose f(x) = f(x₀) + UΣv(x), with a lift v that keeps the distance to x₀."""
    from certgsvd.reporting import documents, terminal

    network = model.load()
    sample = reading.sample(anchor, network)
    svd = certgsvd.gsvd(
        network,
        sample,
        slack=slack,
        construction=construction,
        domain=where.domain(network, reading),
        **vars(work),
        progress=progress,
    )
    if output:
        svd.save(output)
    return Outcome(documents.of_gsvd(svd), terminal.of_gsvd(svd))
