import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from certgsvd.cli.outputs import FILE
from certgsvd.cli.running import BAD_INPUT, NOT_PROVED, OWN_FAULT, Outcome
from certgsvd.core.options import Progress
from certgsvd.files import append_whole, check_apart, check_writable, write_whole


def check(
    progress: Progress,
    config: Annotated[
        Path | None, Argument(help="A TOML file or its folder. Default: certgsvd.toml, or pyproject.toml.")
    ] = None,
    junit: Annotated[Path | None, FILE, Option(metavar="FILE.xml", help="Write JUnit XML here.")] = None,
    certificates: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write each requirement's certificate here.")
    ] = None,
) -> Outcome:
    """Decide every requirement in a configuration file."""
    from certgsvd.gate import run, summary
    from certgsvd.gate.config import files_named

    page = os.environ.get("GITHUB_STEP_SUMMARY")
    if page:
        check_writable(page)
    check_apart([Path(path) for path in (junit, page, certificates) if path], files_named(config))
    results = run.check(config, certificates=certificates, progress=progress)
    progress("Writing the results", 1.0)
    if junit:
        write_whole(junit, summary.as_junit(results))
    if page:
        append_whole(page, summary.as_markdown(results).encode())
    errors = [OWN_FAULT if result.own_fault else BAD_INPUT for result in results if result.verdict == "error"]
    shown = summary.as_document(results), summary.for_terminal(results)
    return Outcome(*shown, summary.passed(results), max(errors, default=NOT_PROVED))
