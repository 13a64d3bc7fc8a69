from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import certgsvd
from certgsvd.cli.decomposing import Decomposing
from certgsvd.cli.groups import Data, GSVDWork, Model, Reading, Where, numbers
from certgsvd.cli.outputs import FILE, PICTURE, picture_option
from certgsvd.cli.running import Outcome
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress

DEFAULT_ROWS = 6


@dataclass(frozen=True)
class Grid:
    samples: Annotated[
        str | None, Option(metavar="I,...", help=f"One row for each. Default: the first {DEFAULT_ROWS}.")
    ] = None
    towards: Annotated[
        str | None, Option(metavar="J,...", help="Interpolate from each sample's output to that of these.")
    ] = None
    hold: Annotated[bool, Option("--hold", help="With --towards, keep the null-space part fixed.")] = False
    columns: Annotated[int, Option(metavar="N", help="Decoded inputs in a row.")] = 8
    refine: Annotated[int, Option(metavar="STEPS", help="Gradient steps that reduce each error.")] = 0


def pullback(
    model: Model,
    data: Data,
    grid: Grid,
    decomposing: Decomposing,
    where: Where,
    reading: Reading,
    work: GSVDWork,
    progress: Progress,
    plot: Annotated[Path | None, PICTURE, picture_option("Draw the grid of images.")] = None,
    output: Annotated[
        Path | None, FILE, Option("-o", "--output", metavar="FILE.npz", help="Save the decoded inputs.")
    ] = None,
) -> Outcome:
    """Decode other inputs with a sample's output, or a line of outputs. MODEL may be a saved SVDNet."""
    from certgsvd.reporting import diagnostics

    starts, ends = numbers(grid.samples, int, "--samples"), numbers(grid.towards, int, "--towards")
    if ends and len(ends) != len(starts or ()):
        raise InputError("--towards needs --samples, with as many numbers")
    if grid.hold and not ends:
        raise InputError("--hold is for an interpolation; add --towards")
    decompose, samples = decomposing.open(model, data, where, reading, work, progress)
    if plot:
        from certgsvd.reporting.figures import require_image

        require_image(samples.x[0])
    svd = decompose()
    starts = starts or tuple(range(min(DEFAULT_ROWS, len(samples.x))))
    size: dict[str, Any] = {"columns": grid.columns, "refine": grid.refine}
    if ends:
        found = certgsvd.interpolate(
            svd, samples.x, [*zip(starts, ends, strict=True)], **size, hold=grid.hold
        )
    else:
        found = certgsvd.null_samples(svd, samples.x, starts, **size, seed=work.seed)
    if output:
        found.save(output)
    if plot:
        certgsvd.plot_pullbacks(found, plot)
    about = model.model, starts, ends
    return Outcome(diagnostics.pullback_document(found, *about), diagnostics.pullback_display(found, *about))
