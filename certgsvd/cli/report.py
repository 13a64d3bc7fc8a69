from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import certgsvd
from certgsvd.cli.outputs import FILE
from certgsvd.cli.running import Outcome
from certgsvd.core.options import Progress
from certgsvd.reporting.text import printable


def report(
    certificates: Annotated[list[Path], Argument(help="Files that -o wrote, about one model or several.")],
    output: Annotated[
        Path, FILE, Option("-o", "--output", metavar="FILE.html|.md", help="Write the report here.")
    ],
    progress: Progress,
) -> Outcome:
    """Show stored certificates as one HTML page, or as Markdown for a pull request."""
    certgsvd.report(certificates, output, progress=progress)
    document = {"report": str(output), "certificates": list(map(str, certificates))}
    said = f"Wrote {output}. It shows stored claims, which certgsvd verify proves again."
    return Outcome(document, printable(said))
