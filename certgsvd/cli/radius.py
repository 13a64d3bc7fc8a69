import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Data, Model, Reading, Rounding, Where, Work
from certgsvd.cli.outputs import CertificatePath, CounterexamplesPath
from certgsvd.cli.running import Outcome
from certgsvd.cli.streams import tell
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress, Task
from certgsvd.options import Engine


@dataclass(frozen=True)
class Question:
    norm: Annotated[str, Option(metavar="[2|inf]")] = "2"
    eps: Annotated[float | None, Option(metavar="E", help="Decide each sample at this radius.")] = None
    eps_only: Annotated[bool, Option("--eps-only", help="Look for no radius beyond --eps: far quicker.")] = (
        False
    )
    attack: Annotated[
        bool, Option("--attack/--no-attack", help="Look for counterexamples, the other end of each bracket.")
    ] = True
    arithmetic: Rounding = None
    task: Annotated[
        Task | None,
        Option(help="The outputs give one class, a label each, or values to hold within --tolerance."),
    ] = None
    threshold: Annotated[
        float | None, Option(metavar="T", help="A single output, or each label's, means 1 above this.")
    ] = None
    tolerance: Annotated[
        float | None, Option(metavar="D", help="The most that a regression's outputs may move.")
    ] = None
    splitting: Annotated[
        float,
        Option(metavar="FACTOR", help="Multiply the effort's work on branch and bound. 0 leaves it out."),
    ] = 1.0
    global_only: Annotated[
        bool,
        Option("--global-only", help="Use the global bound alone: far quicker, and enough after harden."),
    ] = False
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="After the effort's work, go on splitting until then.")
    ] = None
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
    ignore_labels: Annotated[
        bool, Option("--ignore-labels", help="Ask only that predictions are stable, right or wrong.")
    ] = False,
    counterexamples: CounterexamplesPath = None,
    output: CertificatePath = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS|local", help="Spread the samples over a Ray cluster.")
    ] = None,
) -> Outcome:
    """Bracket how far each sample can move before its class changes, or an output moves too far.

    With -o FILE, finished samples are kept in FILE.journal until the end, and a rerun resumes from there.
    """
    from certgsvd.analyses.radius.analysis import check_norm
    from certgsvd.gate import vacuity
    from certgsvd.reporting import documents, failures, terminal
    from certgsvd.reporting.advice import Tried
    from certgsvd.runs.journal import Journal

    if min_certified is not None and (question.eps is None or not 0 < min_certified <= 1):
        raise InputError("--min-certified takes a share above 0 and at most 1, and needs --eps")
    if (min_certified is not None or output) and question.engine is not Engine.NATIVE:
        raise InputError("--min-certified and -o need a proof, which --engine auto-lirpa does not give")
    network = model.load()
    labelled = not ignore_labels and question.task is not Task.REGRESSION
    samples, domain = data.read(network, reading, labelled), where.domain(network, reading)
    if min_certified is not None and question.eps is not None:
        if labelled:
            vacuity.require_labels(samples.y, "--ignore-labels")
        vacuity.require_room(question.eps, domain.fitted(network.input_shape), check_norm(question.norm))
    with Journal(f"{output}.journal") if output else contextlib.nullcontext() as journal:
        running = {**vars(work), "progress": progress, "journal": journal, "ray": ray}
        # The data's reader has asked about the scale already.
        radii = certgsvd.radius(network, samples, **vars(question), domain=domain, raw_pixels=True, **running)
        advice, notes, count, eps = None, radii.notes, len(radii.radius), question.eps
        if min_certified and eps and (verdict := radii.verdict(eps, min_certified)) != "proved":
            most_wrong = sum(right / count >= min_certified for right in range(count))
            advice = partial(failures.on_radii, radii, eps, most_wrong, verdict, work.effort)
            notes += (failures.note(f"--min-certified {min_certified}", verdict, advice),)
        if output:
            replace(radii, notes=notes).save(output)
        if counterexamples:
            radii.save_counterexamples(counterexamples)
    if journal and journal.resumed:
        tell(f"certgsvd: {journal.resumed} samples came from an earlier run, proved again")
    document, tried = documents.of_radii(radii, min_certified), Tried(work.effort)
    if advice is None:
        return Outcome(document, terminal.of_radii(radii, min_certified, tried=tried))
    remedy = advice(failures.Subject(vars(model) | vars(data) | vars(where) | vars(reading)))
    return Outcome(
        document | {"advice": remedy}, terminal.of_radii(radii, min_certified, remedy, tried), holds=False
    )
