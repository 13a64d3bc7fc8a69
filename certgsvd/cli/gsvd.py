from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Anchor, Model, Reading, Slack, Where, Work
from certgsvd.cli.outputs import CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress
from certgsvd.options import DEFAULT_SLACK, Construction


def gsvd(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    anchor: Anchor = None,
    slack: Slack = DEFAULT_SLACK,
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
