from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Model, Work
from certgsvd.cli.running import Outcome
from certgsvd.errors import InputError
from certgsvd.options import Progress


def lipschitz(
    model: Model,
    work: Work,
    progress: Progress,
    limit: Annotated[
        float | None,
        Option("--max", metavar="L", help="Exit with 1 unless the constant is proved at most L."),
    ] = None,
) -> Outcome:
    """Bracket the L2 Lipschitz constant, block by block."""
    from certgsvd.reporting import documents, terminal

    if limit is not None and not 0 <= limit < float("inf"):
        raise InputError(f"--max must be a finite number, 0 or more, not {limit}")
    bound = certgsvd.lipschitz(model.load(), **vars(work), progress=progress)
    document = documents.of_bound(bound, limit)
    holds = limit is None or bound.verdict(limit) == "proved"
    return Outcome(document, terminal.of_bound(bound, limit), holds)
