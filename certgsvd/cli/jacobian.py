from dataclasses import replace
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Model, Reading, Timeout, Where, Work, numbers
from certgsvd.cli.outputs import CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress


def jacobian(
    model: Model,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    gap: Annotated[
        float | None,
        Option(metavar="G", help="Stop once each bound is within G times its output's steepest slope."),
    ] = None,
    increasing: Annotated[
        str | None,
        Option(metavar="J,...", help="Exit with 1 unless no output can fall as these inputs rise."),
    ] = None,
    decreasing: Annotated[
        str | None, Option(metavar="J,...", help="Exit with 1 unless no output can rise as these inputs do.")
    ] = None,
    outputs: Annotated[
        str | None, Option(metavar="I,...", help="Require that of these outputs alone.")
    ] = None,
    timeout: Timeout = None,
    output: CertificatePath = None,
) -> Outcome:
    """Bracket each partial derivative, or decide monotonicity."""
    from certgsvd.analyses.jacobians.result import signs_for
    from certgsvd.reporting import documents, failures, terminal
    from certgsvd.reporting.advice import Tried

    rising, falling = (
        numbers(increasing, int, "--increasing") or (),
        numbers(decreasing, int, "--decreasing") or (),
    )
    chosen = numbers(outputs, int, "--outputs")
    if both := set(rising) & set(falling):
        raise InputError(f"input {min(both)} is in both --increasing and --decreasing; keep one")
    if chosen and not (rising or falling):
        raise InputError("--outputs goes with --increasing or --decreasing; add one, or remove it")
    network, signs = model.load(), None
    if rising or falling:
        signs = signs_for(network, 1, rising, chosen) + signs_for(network, -1, falling, chosen)
    domain = where.domain(network, reading)
    found = certgsvd.jacobian(
        network, domain=domain, gap=gap, required=signs, timeout=timeout, **vars(work), progress=progress
    )
    verdict = None if signs is None else found.verdict(signs)
    document, remedy, notes = documents.of_jacobian(found, verdict), "", found.notes
    if verdict and verdict != "proved":
        remedy = document["advice"] = failures.on_effort(verdict, work.effort, timed=timeout is not None)
        notes += (failures.note("of monotonicity", verdict, lambda _: remedy),)
    if output:
        replace(found, notes=notes).save(output)
    display = terminal.of_jacobian(found, signs, remedy, Tried(work.effort, timeout))
    return Outcome(document, display, holds=not remedy)
