from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Model, Reading, Where, Work
from certgsvd.cli.outputs import CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress
from certgsvd.options import Method


def lipschitz(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    limit: Annotated[
        float | None,
        Option("--max", metavar="L", help="Exit with 1 unless the constant is proved at most L."),
    ] = None,
    method: Annotated[Method, Option(help="sdp is the slow reference, for small nets.")] = Method.ELLIPSOID,
    output: CertificatePath = None,
) -> Outcome:
    """Bracket the L2 Lipschitz constant, block by block."""
    from certgsvd.gate import vacuity
    from certgsvd.reporting import documents, terminal

    if limit is not None and not 0 <= limit < float("inf"):
        raise InputError(f"--max must be a finite number, 0 or more, not {limit}")
    network = model.load()
    domain = where.domain(network, reading)
    if limit is not None:
        vacuity.require_two_points(domain.fitted(network.input_shape))
    bound = certgsvd.lipschitz(network, domain=domain, method=method, **vars(work), progress=progress)
    if output:
        bound.save(output)
    document = documents.of_bound(bound, limit)
    holds = limit is None or bound.verdict(limit) == "proved"
    return Outcome(document, terminal.of_bound(bound, limit), holds)
