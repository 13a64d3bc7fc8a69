"""A stated figure is the found one, rounded up to six digits."""

import pytest

from certgsvd.core.certificate.schema import BlockFigures, Figures
from certgsvd.core.errors import ProofFailure
from certgsvd.core.lipschitz.figures import check_figures, rounds_to

BLOCK = BlockFigures(name="a", op="Dense", inputs=[0], bounds=["2"], proved="2", witness=0.25)
FOUND = Figures(block_bound="2", blocks=[BLOCK])


@pytest.mark.parametrize(
    ("stated", "found", "accepted"),
    [
        ("1.23457", "1.234565", True),
        ("1.23456", "1.234565", False),
        ("1.23458", "1.234565", False),
        # Another machine's bound may lie just on the other side of a sixth digit.
        ("2", "2.0000001", True),
        ("2.00001", "1.9999999", True),
        ("1.99999", "1.9999999", False),
    ],
)
def test_a_figure_is_rounded_up(stated, found, accepted):
    assert rounds_to(stated, found, 1) == accepted


@pytest.mark.parametrize(
    "change", [{"op": "Conv"}, {"inputs": [1]}, {"bounds": ["1"]}, {"proved": "1"}, {"witness": 0.3}], ids=str
)
def test_each_figure_of_a_block_is_compared(change):
    check_figures(FOUND, FOUND)
    with pytest.raises(ProofFailure, match="layer 'a'"):
        check_figures(Figures(block_bound="2", blocks=[BLOCK.model_copy(update=change)]), FOUND)


def test_the_block_bound_is_compared():
    with pytest.raises(ProofFailure, match="block bound"):
        check_figures(Figures(block_bound="1", blocks=[BLOCK]), FOUND)
