from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Box, Data, Model, Reading, Seed
from certgsvd.cli.outputs import PICTURE, CounterexamplesPath, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress, Task
from certgsvd.options import ATTACK_QUERIES


@dataclass(frozen=True)
class Search:
    queries: Annotated[int, Option(metavar="N", help="The most for one sample.")] = ATTACK_QUERIES
    guided: Annotated[
        bool, Option("--guided/--unguided", help="Search in the row space learnt at earlier samples.")
    ] = True
    task: Annotated[Task | None, Option(help="classify says that the outputs give one class.")] = None
    threshold: Annotated[float | None, Option(metavar="T", help="One output means class 1 above this.")] = (
        None
    )


def attack(
    model: Model,
    data: Data,
    search: Search,
    reading: Reading,
    progress: Progress,
    box: Box = None,
    seed: Seed = 0,
    detect: Annotated[bool, Option(help="Test the lift's detector on the counterexamples.")] = True,
    counterexamples: CounterexamplesPath = None,
    plot: Annotated[Path | None, PICTURE, picture_option("Draw the detector's ROC curve.")] = None,
) -> Outcome:
    """Find near inputs of another class (L2), from the model's outputs alone."""
    from certgsvd.reporting import black_box

    if plot and not detect:
        raise InputError("--plot draws the detector's curve, so drop --no-detect")
    function = model.load_bare()
    samples, domain = data.read(function, reading), certgsvd.Domain(*box or ())
    attacks = certgsvd.guided_attack(
        function, samples.x, samples.y, **vars(search), domain=domain, progress=progress
    )
    if counterexamples:
        attacks.save_counterexamples(counterexamples)
    found, detection, notes = attacks.found, None, []
    if detect:
        progress("testing the detector", 1.0)
        try:
            detection = certgsvd.detection(
                function,
                samples.x,
                attacks.counterexamples[found],
                found,
                threshold=search.threshold,
                seed=seed,
            )
        except InputError as error:
            notes.append(f"The detector was not tested{', so nothing was drawn' if plot else ''}: {error}.")
    if plot and detection:
        certgsvd.plot_roc(detection, plot)
    notes.append(_rule(search.threshold))
    if samples.y is None:
        notes.append("No labels were used, so each sample's prediction is attacked, right or wrong.")
    parts = attacks, detection, notes
    return Outcome(black_box.attack_document(*parts), black_box.attack_display(*parts))


def _rule(threshold: float | None) -> str:
    if threshold is None:
        return "The class is the largest output, or the sign of a single one."
    return f"The class is 1 where the output exceeds {threshold}."
