"""From certificates to a report file."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress, silent
from certgsvd.files import check_apart, check_writable, write_whole
from certgsvd.reporting import comparison, markdown, page, sections
from certgsvd.reporting.outline import Chapter
from certgsvd.reporting.stored import Source, Stored, by_model, read

MOST_CERTIFICATES = 300
FORMATS: dict[str, Callable[[Sequence[Chapter]], str]] = {
    ".html": page.render,
    ".htm": page.render,
    ".md": markdown.render,
}


@public
def report(certificates: Source | Iterable[Source], path: str | Path, *, progress: Progress = silent) -> None:
    """Write an .html page or .md text on certificates, given as paths or as the results that would save them.

    It needs no model and proves nothing: a seal shows damage, but only `verify` shows that a claim is true.
    """
    several = isinstance(certificates, Iterable) and not isinstance(certificates, str)
    sources: list[Source] = list(certificates) if several else [certificates]  # type: ignore[arg-type, list-item]
    check_writable(path)
    render = FORMATS.get(Path(path).suffix.lower())
    if render is None:
        raise InputError(f"cannot tell which format {path} should have; end its name in .html or .md")
    if not 0 < len(sources) <= MOST_CERTIFICATES:
        raise InputError(f"a report takes 1 to {MOST_CERTIFICATES} certificates, not {len(sources)}")
    check_apart([Path(path)], (Path(source) for source in sources if isinstance(source, str | os.PathLike)))
    stored: list[Stored] = []
    for source in sources:
        progress("Reading certificates", len(stored) / len(sources) / 2)
        stored.append(read(source))
    progress("Writing the report", 0.5)
    checkpoints = by_model(stored)
    overview = [comparison.chapter(checkpoints)] if len(checkpoints) > 1 else []
    write_whole(path, render([*overview, *map(sections.chapter, checkpoints)]).encode())
