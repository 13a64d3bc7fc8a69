"""How results show themselves, at a prompt and in a notebook. `certgsvd.reporting` does the work."""

from pathlib import Path
from typing import TYPE_CHECKING

from certgsvd.calls import public

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Displayed:
    """The base of every result. A dataclass must keep this repr, with `repr=False`."""

    def __repr__(self) -> str:
        from certgsvd.reporting.headlines import headline

        return f"<{type(self).__name__} {headline(self)}>"

    def _repr_html_(self) -> str:
        from certgsvd.reporting.notebook import as_html

        return as_html(self)

    @public
    def plot(self, path: str | Path | None = None) -> "Figure":
        """A matplotlib figure, which a notebook shows. With a `path`, it is also saved as PNG, SVG or PDF."""
        from certgsvd.reporting.notebook import plot

        return plot(self, path)
