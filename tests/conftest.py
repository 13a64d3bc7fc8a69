import os
from pathlib import Path

import pytest
import torch

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"

# Each parallel worker has one core.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def require(present, reason):
    """Skip for users who lack something optional; CI, which must run everything, fails instead."""
    if not present:
        (pytest.fail if os.environ.get("CERTGSVD_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def corpus():
    require(CORPUS.is_dir(), "the reference corpus is not beside the checkout")
    return CORPUS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collectstart():
    """Layers and tensors that a test file makes on import are seeded too."""
    torch.manual_seed(0)
