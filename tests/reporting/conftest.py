import pytest

import certgsvd
from tests.cli.conftest import answer, run  # noqa: F401
from tests.reporting.reports import classifier, images


@pytest.fixture(scope="session")
def results():
    """One result of each kind, on a small image classifier with hostile names."""
    network = classifier(seed=0)
    return {
        "lipschitz": certgsvd.lipschitz(network, effort="fast"),
        "gsvd": certgsvd.gsvd(network, effort="fast"),
        "radius": certgsvd.radius(network, *images(network), eps=0.05, effort="fast"),
    }


@pytest.fixture(scope="session")
def certificates(results):
    return {kind: result.certificate() for kind, result in results.items()}


@pytest.fixture(scope="session")
def rivals():
    """Certificates about another checkpoint of the same name."""
    network = classifier(seed=1)
    radii = certgsvd.radius(network, *images(classifier(seed=0)), eps=0.05, effort="fast")
    found = certgsvd.lipschitz(network, effort="fast"), certgsvd.gsvd(network, effort="fast"), radii
    return [result.certificate() for result in found]


@pytest.fixture
def written(tmp_path):
    """The text of a report."""

    def write(sources, suffix=".md"):
        certgsvd.report(sources, tmp_path / f"report{suffix}")
        return (tmp_path / f"report{suffix}").read_text(encoding="utf-8")

    return write
