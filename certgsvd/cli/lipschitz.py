from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Model, Reading, Timeout, Where, Work
from certgsvd.cli.outputs import CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress
from certgsvd.options import Method, checked_number


def lipschitz(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    norm: Annotated[str, Option(metavar="[1|2|inf]", help="Of both the input and the output.")] = "2",
    gap: Annotated[
        float | None, Option(metavar="G", help="Stop once the bound is at most 1 + G times the witness.")
    ] = None,
    limit: Annotated[
        float | None,
        Option("--max", metavar="L", help="Exit with 1 unless the constant is proved at most L."),
    ] = None,
    timeout: Timeout = None,
    method: Annotated[Method, Option(help="sdp is the slow reference, for small nets.")] = Method.ELLIPSOID,
    output: CertificatePath = None,
) -> Outcome:
    """Bracket the Lipschitz constant."""
    from certgsvd.gate import vacuity
    from certgsvd.reporting import documents, failures, terminal
    from certgsvd.reporting.advice import Tried

    limit = None if limit is None else checked_number(limit, "--max")
    network = model.load()
    domain = where.domain(network, reading)
    if limit is not None:
        vacuity.require_two_points(domain.fitted(network.input_shape))
    bound = certgsvd.lipschitz(
        network,
        domain=domain,
        norm=norm,
        gap=gap,
        limit=limit,
        timeout=timeout,
        method=method,
        **vars(work),
        progress=progress,
    )
    tried = Tried(work.effort, timeout, method)
    if limit is None or (verdict := bound.verdict(limit)) == "proved":
        if output:
            bound.save(output)
        return Outcome(documents.of_bound(bound, limit), terminal.of_bound(bound, limit, tried=tried))
    advice = partial(failures.on_bound, bound, limit, verdict, work.effort)
    if output:
        replace(bound, notes=(*bound.notes, failures.note(f"--max {limit}", verdict, advice))).save(output)
    remedy = advice(failures.Subject(vars(model) | vars(where) | vars(reading)))
    document = documents.of_bound(bound, limit) | {"advice": remedy}
    return Outcome(document, terminal.of_bound(bound, limit, remedy, tried), holds=False)
