"""An outline as one HTML page that loads nothing and runs nothing."""

import re
from collections.abc import Sequence

import jinja2

from certgsvd.reporting import pictures
from certgsvd.reporting.outline import STORED_CLAIMS, Chapter, Section
from certgsvd.reporting.text import printable


def render(chapters: Sequence[Chapter]) -> str:
    return _template("report.html").render(chapters=chapters, stored_claims=STORED_CLAIMS)


def fragment(section: Section) -> str:
    """For a notebook."""
    return _template("fragment.html").render(section=section)


def plain_fragment(title: str, text: str, picture: str) -> str:
    return _template("fragment.html").render(section=None, title=title, text=text, picture=picture)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("certgsvd.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "printable": printable,
        "drawn": pictures.drawn,
        "panels": pictures.panels,
        "colour": pictures.colour_of,
        "split_at_options": re.compile(r"(--[a-z-]+)").split,
    }
    return environment.get_template(name)
