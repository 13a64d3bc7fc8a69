import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import certgsvd
from certgsvd.cli.groups import Model, Rounding, Timeout, Work
from certgsvd.cli.outputs import FILE, CertificatePath
from certgsvd.cli.running import Outcome
from certgsvd.cli.streams import tell
from certgsvd.core.options import Progress
from certgsvd.files import write_whole
from certgsvd.options import deadline_after


def prove(
    model: Model,
    property: Annotated[Path, Argument(help="A VNN-LIB file, which may be gzipped.")],
    work: Work,
    progress: Progress,
    timeout: Timeout = None,
    arithmetic: Rounding = None,
    counterexample: Annotated[
        Path | None, FILE, Option(metavar="FILE.npz", help="Save the counterexample here, if there is one.")
    ] = None,
    result: Annotated[
        Path | None, FILE, Option(metavar="FILE", help="Write the verdict here, in VNN-COMP's format.")
    ] = None,
    output: CertificatePath = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS|local", help="Spread the clauses over a Ray cluster.")
    ] = None,
) -> Outcome:
    """Prove a property, or find a counterexample. Exit with 1 unless it is proved."""
    from certgsvd.reporting import documents, terminal
    from certgsvd.reporting.properties import competition_result

    deadline = None if timeout is None else deadline_after(timeout)
    network = model.load()
    claim = certgsvd.read_property(property, network)
    left = None if deadline is None else max(deadline - time.monotonic(), sys.float_info.min)
    answer = certgsvd.prove(
        network, claim, timeout=left, arithmetic=arithmetic, ray=ray, **vars(work), progress=progress
    )
    if result:
        write_whole(result, competition_result(answer).encode())
    for path, exists, save in (
        (output, answer.verdict != "unknown", answer.save),
        (counterexample, answer.verdict == "refuted", answer.save_counterexample),
    ):
        if path and exists:
            save(path)
        elif path:
            earlier = "; the file there is from an earlier run" * path.exists()
            tell(f"certgsvd: the verdict is {answer.verdict}, so {path} is not written{earlier}")
    return Outcome(documents.of_answer(answer), terminal.of_answer(answer), answer.verdict == "proved")
