from pathlib import Path
from typing import Annotated

import certgsvd
from certgsvd.cli.decomposing import Decomposing
from certgsvd.cli.groups import Data, GSVDWork, Model, Reading, Where
from certgsvd.cli.outputs import PICTURE, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress


def bias(
    model: Model,
    data: Data,
    decomposing: Decomposing,
    where: Where,
    reading: Reading,
    work: GSVDWork,
    progress: Progress,
    plot: Annotated[Path | None, PICTURE, picture_option("Draw the spectrum and the shares.")] = None,
) -> Outcome:
    """Show the spectrum, and where each class's energy lies. MODEL may be a saved SVDNet."""
    from certgsvd.reporting import diagnostics

    decompose, samples = decomposing.open(model, data, where, reading, work, progress)
    svd = decompose()
    found = certgsvd.bias(svd, samples.x, samples.y, progress=progress)
    if plot:
        certgsvd.plot_bias(found, plot)
    about = model.model, svd.certified, samples.y is not None
    return Outcome(diagnostics.bias_document(found, *about), diagnostics.bias_display(found, *about))
