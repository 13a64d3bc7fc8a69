import contextlib
from dataclasses import dataclass
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Data, Model, Reading, Where, Work
from certgsvd.cli.outputs import CertificatePath, CounterexamplesPath
from certgsvd.cli.running import Outcome
from certgsvd.cli.streams import tell
from certgsvd.errors import InputError
from certgsvd.options import Arithmetic, Engine, Progress


@dataclass(frozen=True)
class Question:
    norm: Annotated[str, Option(metavar="[2|inf]")] = "2"
    eps: Annotated[float | None, Option(metavar="E", help="Decide each sample at this radius.")] = None
    eps_only: Annotated[bool, Option("--eps-only", help="Look for no radius beyond --eps: far quicker.")] = (
        False
    )
    arithmetic: Annotated[Arithmetic, Option(help="float32 also covers the deployed model's rounding.")] = (
        Arithmetic.FLOAT32
    )
    engine: Annotated[Engine, Option(help="auto-lirpa has no rounding control.")] = Engine.NATIVE


def radius(
    model: Model,
    data: Data,
    question: Question,
    where: Where,
    reading: Reading,
    work: Work,
    progress: Progress,
    min_certified: Annotated[
        float | None, Option(metavar="SHARE", help="Exit with 1 unless this share is certified at --eps.")
    ] = None,
    counterexamples: CounterexamplesPath = None,
    output: CertificatePath = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS|local", help="Spread the samples over a Ray cluster.")
    ] = None,
) -> Outcome:
    """Bracket how far each sample can move before its class changes.

    With -o FILE, finished samples are kept in FILE.journal until the end, and a rerun resumes from there.
    """
    from certgsvd.reporting import documents, terminal
    from certgsvd.robustness.journal import Journal

    if min_certified is not None and (question.eps is None or not 0 <= min_certified <= 1):
        raise InputError("--min-certified takes a share from 0 to 1, and needs --eps")
    if (min_certified is not None or output) and question.engine is not Engine.NATIVE:
        raise InputError("--min-certified and -o need a proof, which --engine auto-lirpa does not give")
    network = model.load()
    samples, domain = data.read(network, reading), where.domain(network, reading)
    with Journal(f"{output}.journal") if output else contextlib.nullcontext() as journal:
        running = {**vars(work), "progress": progress, "journal": journal, "ray": ray}
        radii = certgsvd.radius(network, samples.x, samples.y, **vars(question), domain=domain, **running)
        if output:
            radii.save(output)
        if counterexamples:
            radii.save_counterexamples(counterexamples)
    if journal and journal.resumed:
        tell(f"certgsvd: {journal.resumed} samples came from an earlier run, proved again")
    holds = min_certified is None or (
        question.eps is not None and radii.verdict(question.eps, min_certified) == "proved"
    )
    return Outcome(documents.of_radii(radii, min_certified), terminal.of_radii(radii, min_certified), holds)
