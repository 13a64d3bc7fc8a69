"""A progress bar for long calls, on a terminal or in a notebook."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar

from certgsvd.core.options import Progress, silent

# A notebook's bar is sent at most once in so many seconds.
NOTEBOOK_INTERVAL = 0.2

_has_bar = ContextVar("has_bar", default=False)


@contextlib.contextmanager
def progress_bar(title: str, delay: float = 0.0) -> Iterator[Progress]:
    """The Progress that shows a bar after `delay` seconds: in a notebook, or on stderr if that is a terminal.

    Within another bar it shows nothing.
    """
    if _has_bar.get():
        yield silent
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_has_bar.reset, _has_bar.set(True))
        due = time.monotonic() + delay
        opened: list[Progress] = []

        def progress(doing: str, done: float) -> None:
            if not opened and time.monotonic() >= due:
                opened.append(stack.enter_context(_in_notebook() if _has_kernel() else _on_terminal()))
            if opened:
                opened[0](doing, done)

        progress(title, 0.0)
        yield progress


def _has_kernel() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextlib.contextmanager
def _in_notebook() -> Iterator[Progress]:
    """Plain HTML, which needs no widgets."""
    from IPython.display import DisplayHandle

    handle, due = DisplayHandle(), 0.0
    handle.display({"text/plain": ""}, raw=True)

    def progress(doing: str, done: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + NOTEBOOK_INTERVAL
            bar = f'<progress value="{done:.3f}"></progress> {html.escape(doing)}'
            handle.update({"text/html": bar, "text/plain": f"{doing} ({done:.0%})"}, raw=True)

    try:
        yield progress
    finally:
        handle.update({"text/plain": ""}, raw=True)


@contextlib.contextmanager
def _on_terminal() -> Iterator[Progress]:
    import rich.console
    import rich.progress

    console = rich.console.Console(file=sys.stderr, stderr=True)
    if not console.is_terminal:
        yield silent
        return
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn()
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=min(done, 0.999))
