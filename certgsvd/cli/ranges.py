from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Model, Reading, Rounding, Timeout, Where, Work
from certgsvd.cli.outputs import CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress
from certgsvd.options import DEFAULT_GAP


def output_range(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    gap: Annotated[
        float, Option(metavar="G", help="Stop once each range is at most 1 + G times the attained one.")
    ] = DEFAULT_GAP,
    timeout: Timeout = None,
    arithmetic: Rounding = None,
    output: CertificatePath = None,
) -> Outcome:
    """Bracket each output's least and greatest value on a box or a ball."""
    from certgsvd.reporting import documents, terminal
    from certgsvd.reporting.advice import Tried

    network = model.load()
    ranges = certgsvd.output_range(
        network,
        domain=where.domain(network, reading),
        gap=gap,
        timeout=timeout,
        arithmetic=arithmetic,
        **vars(work),
        progress=progress,
    )
    if output:
        ranges.save(output)
    return Outcome(documents.of_ranges(ranges), terminal.of_ranges(ranges, Tried(work.effort, timeout)))
