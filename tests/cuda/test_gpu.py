"""On a real GPU: what proofs/rounding.md assumes of it, and that its results repeat and verify elsewhere."""

import math
from fractions import Fraction

import mpmath
import pytest
import torch

from certgsvd.core.graph import convolutions
from certgsvd.core.graph.ops import Conv
from certgsvd.core.rigor.rounding import UNIT, divided, down, mean, up
from certgsvd.storage.certificates import read_certificate
from tests.cuda import cases
from tests.graph.test_convolutions import LAYOUTS, whole_numbers
from tests.rigor.settings import assigned

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")

LEAST = 2.0**-1074
# Each library function, its exact value, and the range that it is tried on.
FUNCTIONS = {
    "exp": (mpmath.exp, -740, 700),
    "expm1": (mpmath.expm1, -40, 2),
    "log": (mpmath.log, 1e-3, 100),
    "log1p": (mpmath.log1p, 0, 2),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), 1e-3, 100),
    "tanh": (mpmath.tanh, -5, 5),
    "cosh": (mpmath.cosh, -64, 64),
    "erfc": (mpmath.erfc, -6, 27),
    "sigmoid": (mpmath.sigmoid, -700, 40),
}


def test_arithmetic_is_ieee_with_subnormals():
    scales = 2.0 ** torch.randint(-1074, 500, (2, 4000)).double()
    a, b = (1 + torch.rand(2, 4000, dtype=torch.float64)) * scales
    for operation in (torch.add, torch.sub, torch.mul, torch.div):
        assert torch.equal(operation(a.to("cuda"), b.to("cuda")).cpu(), operation(a, b))
    for operation in (up, down, torch.reciprocal, lambda x: divided(x, 3)):
        assert torch.equal(operation(a.to("cuda")).cpu(), operation(a))
    rows = whole_numbers(500, 7)
    assert torch.equal(mean(rows.to("cuda")).cpu(), mean(rows))


def test_a_root_is_next_to_the_exact_one():
    x = torch.rand(500, dtype=torch.float64).to("cuda")
    for low, square, high in torch.stack([down(x.sqrt()), x, up(x.sqrt())], 1).tolist():
        assert Fraction(low) ** 2 <= square <= Fraction(high) ** 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_library_functions_err_by_at_most_sixteen_units(name):
    exact, low, high = FUNCTIONS[name]
    x = torch.empty(1000, dtype=torch.float64).uniform_(low, high)
    with mpmath.workprec(200):
        for point, value in zip(x.tolist(), getattr(x.to("cuda"), name)().tolist(), strict=True):
            truth = exact(mpmath.mpf(point))
            assert abs(value - truth) <= 16 * (UNIT * abs(truth) + LEAST), point


@pytest.mark.parametrize("size", [8, 2048])
def test_each_output_of_a_product_adds_only_its_own_terms(size):
    # Strassen's algorithm, or fixed point, would lose the small terms next to the huge ones.
    a, b = whole_numbers(size, size), whole_numbers(size, size)
    a[:, 0], b[0] = math.ldexp(1, 300), 0
    assert torch.equal((a.to("cuda") @ b.to("cuda")).cpu(), a @ b)


@pytest.mark.parametrize(("weight", "stride", "dilation", "padding", "groups", "size"), LAYOUTS)
def test_convolutions_of_whole_numbers_are_exact(weight, stride, dilation, padding, groups, size):
    weight = whole_numbers(*weight)
    x, found = whole_numbers(5, groups * weight.shape[1], *size), []
    for device in ("cpu", "cuda"):
        op = Conv(weight.to(device), None, stride, dilation, padding, groups)
        y = convolutions.correlate(op, x.to(device), padding)
        found.append([y.cpu(), convolutions.spread(op, y).cpu()])
    assert all(map(torch.equal, *found))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    cases.fill(folder)
    return folder


def outcome(line, folder):
    """All that the command says and certifies, but for how long it took."""
    document = cases.run(line, folder, "cuda")
    for result in document.get("results", ()):
        del result["seconds"]
    stored = read_certificate(folder / line.split()[-1]).tensors if line.endswith(".cert") else {}
    return document, {key: tensor.numpy().tobytes() for key, tensor in stored.items()}


@pytest.mark.parametrize("line", [line for line in cases.CASES.values() if not line.startswith("verify")])
def test_a_rerun_gives_the_same_answer_whatever_the_user_has_set(line, folder):
    first = outcome(line, folder)
    with (
        assigned(torch.backends.cudnn, "benchmark", True),
        assigned(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ):
        assert outcome(line, folder) == first


@pytest.mark.parametrize(("maker", "checker"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_certificates_verify_on_the_other_device(maker, checker, folder):
    for line in cases.CASES.values():
        if line.endswith(".cert"):
            cases.run(line, folder, maker)
    for line in cases.verifications():
        cases.run(line, folder, checker)
