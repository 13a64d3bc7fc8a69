"""Every rule names a lemma, and every lemma that is named is proved."""

import re
import typing
from pathlib import Path

import pytest

import certgsvd
from certgsvd.core.graph import ops
from certgsvd.core.graph.activations import CURVES
from certgsvd.core.lipschitz.rules import BLOCK_RULES
from certgsvd.core.radii.routes import ROUTES

SECTIONS = [
    section
    for page in Path(__file__).parent.glob("*.md")
    for section in page.read_text("utf-8").split("\n## ")[1:]
]
PROVED = {section.split("`")[1] for section in SECTIONS if section.startswith("`") and "Proof" in section}


@pytest.mark.parametrize("op", [op for op in typing.get_args(ops.Op) if op is not ops.Input])
def test_every_op_has_a_block_rule_with_a_lemma(op):
    assert BLOCK_RULES[op].lemma in PROVED


@pytest.mark.parametrize("kind", CURVES)
def test_every_activation_has_a_lemma(kind):
    assert CURVES[kind].lemma in PROVED


@pytest.mark.parametrize("route", ROUTES)
def test_every_radius_route_has_a_lemma(route):
    assert ROUTES[route].lemma in PROVED


def test_the_source_cites_only_proved_lemmas():
    source = " ".join(path.read_text("utf-8") for path in Path(certgsvd.__file__).parent.rglob("*.py"))
    citations = re.findall(r"lemmas?\s+((?:`[a-z0-9-]+`[,\s]*(?:and\s+)?)+)", source)
    cited = set(re.findall(r"`([a-z0-9-]+)`", " ".join(citations)))
    assert cited and cited <= PROVED
