from pathlib import Path
from typing import Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Box, Data, GSVDWork, Model, Reading, Shaping, Slack, Where, numbers
from certgsvd.cli.outputs import PICTURE, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress
from certgsvd.options import DEFAULT_RADII, DEFAULT_SLACK, Objective

RADII = ",".join(f"{radius:g}" for radius in DEFAULT_RADII)


def spectrum(
    model: Model,
    data: Data,
    reading: Reading,
    work: GSVDWork,
    progress: Progress,
    radii: Annotated[str, Option(metavar="R,...", help="The balls' L2 radii.")] = RADII,
    box: Box = None,
    slack: Slack = DEFAULT_SLACK,
    objective: Shaping = Objective.VOLUME,
    plot: Annotated[Path | None, PICTURE, picture_option("Draw the spectrum against the radius.")] = None,
) -> Outcome:
    """Prove the anchored GSVD around each sample, on balls of several radii. --limit takes the first few."""
    from certgsvd.reporting import documents, terminal

    network = model.load()
    found = certgsvd.spectra(
        network,
        data.read(network, reading, labelled=False).x,
        numbers(radii, float, "--radii") or (),
        slack=slack,
        objective=objective,
        domain=Where(box).domain(network, reading),
        **vars(work),
        progress=progress,
    )
    if plot:
        certgsvd.plot_against_radius(found, plot)
    return Outcome(documents.of_spectra(found), terminal.of_spectra(found))
