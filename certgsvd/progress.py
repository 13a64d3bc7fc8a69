"""A progress bar for long calls."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from certgsvd.core.options import Progress, silent


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """The Progress that shows a bar on stderr, if that is a terminal."""
    import rich.console
    import rich.progress

    console = rich.console.Console(file=sys.stderr, stderr=True)
    if not console.is_terminal:
        yield silent
        return
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn()
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(title, total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=min(done, 0.999))
