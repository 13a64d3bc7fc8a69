"""The route by one quadratic form: the form itself, each node's summand, and whole radii."""

import itertools
import math
from dataclasses import replace

import cvxpy
import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.ellipsoids.check import with_sections
from certgsvd.core.ellipsoids.relaxation import Section
from certgsvd.core.errors import ProofFailure
from certgsvd.core.forms.curves import least_cost
from certgsvd.core.forms.form import form_of
from certgsvd.core.graph import activations, linear, ops
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.precision import PRECISIONS
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.core.radii.form import margin_floor
from certgsvd.core.radii.routes import FORM, ROUTES, Proofs, proved_radii
from certgsvd.frontends import layers
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.form_iteration import Iteration
from tests.crown.zoo import PARAMETERS, ZOO, conv, dense, moved_by, relu, tokenwise
from tests.nets import GLOBAL_CURVES, build, mlp, random_layers
from tests.radii.forms import constants_with, perturbed
from tests.radii.single_routes import proved_at, query_of
from tests.radii.test_radius_routes import planar_case
from tests.random_graphs import randn, random_convnet, random_graph
from tests.rigor.exact import floats


def max_min(b, x):
    x = dense(b, x, 6)
    first, second = (b.rearrange(x, lambda at, side=side: at[:, side::2]) for side in (0, 1))
    gap = relu(b, b.add(first, b.affine(second, scale=-1.0)))
    return dense(b, b.concat([b.add(second, gap), b.add(first, b.affine(gap, scale=-1.0))], 1), 3)


def skipping(b, x):
    x = dense(b, x, 5)
    x = b.add(x, dense(b, b.activation(dense(b, x, 4), "gelu"), 5))
    return dense(
        b, b.concat([relu(b, x), x, b.activation(x, "leaky_relu", floats([1, 0, -2, 0.1, 1]))], 1), 3
    )


def gapped_pool(b, x):
    """Its windows overlap, repeat an entry, and leave one out."""
    x = b.activation(conv(b, x, 2), "elu", 1.7)
    return dense(b, b.max_over(x, torch.tensor([[1, 0, 1], [1, 2, 4]]), (2,)), 3)


def grouped(b, x):
    x = b.softmax(b.normalize(tokenwise(b, x, 3), 0.5, True), -1, keep=torch.ones(3, 3).tril() > 0)
    return dense(b, b.length(tokenwise(b, x, 2), 0.1), 3)


def padded(b, x):
    x = b.activation(conv(b, conv(b, x, 2), 2), "sigmoid")
    x = relu(b, conv(b, x, 2))
    return dense(b, layers.max_pool(b, x, [layers.sliding_windows(b, 4, 3, 2, 1, (1, 1), False)] * 2), 3)


NETS = {
    **{name: ZOO[name] for name in ("relu", "tanh", "clamp", "layer norm", "rms norm")},
    "max-min": ((4,), max_min),
    "skipping": ((4,), skipping),
    "gapped pool": ((1, 1, 5), gapped_pool),
    "grouped": ((3, 2), grouped),
    "padded": ((1, 1, 4, 4), padded),
}


def whole(graph):
    """One section, in frequency form as far as a net of NETS has one."""
    pools = [node.index for node in graph.nodes if isinstance(node.op, ops.MaxPool)]
    return [Section(0, max(pools, default=0), graph.output.index)]


def real_query(network, sections=None, domain=EVERYWHERE, steps=4):
    query = query_of(network, 2, "real", domain)
    if sections is None:
        return query
    return replace(query, constants=constants_with(query.graph, sections(query.graph), steps))


def matrices(graph, form):
    """Q's matrix, and the output's, in the coordinates of a free change."""
    sizes = [graph.input.size, *(graph.nodes[index].size for index in graph.nonlinear)]
    free = iter(torch.eye(sum(sizes), dtype=torch.float64).split(sizes, 1))
    changes, gram = (
        [next(free).view(-1, *graph.input.shape)],
        lambda rows: rows.flatten(1) @ rows.flatten(1).T,
    )
    total = gram(changes[0])
    for node in graph.nodes[1:]:
        inputs = [changes[source] for source in node.inputs]
        if node.is_linear:
            changes.append(linear.forward(node, *inputs))
            continue
        term, p, w = form[node.index], inputs[0], next(free).view(-1, *node.shape)
        # In these coordinates w is (Δz − cΔp)/√ν, which keeps the matrix well scaled.
        noise = term.radius * term.limit.sqrt()
        if isinstance(node.op, ops.MaxPool):
            member = F.one_hot(node.op.windows, math.prod(p.shape[3:])).amax(1)
            p, z = p.flatten(3)[..., None, :] * member, w.flatten(3)[..., None] * noise
        else:
            z = w * noise + (term.center * p if isinstance(node.op, ops.Activation) else 0)
        total = total + gram(w) - gram(p * (term.radius != 0) / term.limit.sqrt())
        changes.append(z.reshape(-1, *node.shape))
    return total, gram(changes[-1])


def least_eigenvalue(graph, sections):
    """Of Q less the output's square over its squared bound, which is nonnegative too."""
    constants = constants_with(graph, sections)
    bound = compose(with_sections(constants.units, constants.proof.sections))[graph.output.index]
    total, output = matrices(graph, constants.form)
    return float(torch.linalg.eigvalsh(total - output / float(bound) ** 2)[0])


def has_products(graph):
    return any(isinstance(node.op, ops.PRODUCTS) for node in graph.nodes)


@pytest.mark.parametrize("name", NETS)
def test_the_form_is_nonnegative_off_the_curves(name):
    graph = build(*NETS[name]).graph
    assert least_eigenvalue(graph, []) > -1e-9
    assert least_eigenvalue(graph, [Section(0, 0, graph.output.index)]) > -1e-9
    assert least_eigenvalue(graph, whole(graph)) > -1e-9


@pytest.mark.parametrize("name", ["skipping", "gapped pool", "padded"])
def test_each_curve_lies_in_its_term_s_sector(name):
    graph = build(*NETS[name]).graph
    for index, term in constants_with(graph, whole(graph)).form.items():
        if isinstance((node := graph.nodes[index]).op, ops.Activation):
            p, other = randn(2, 200, *node.shape)
            slopes = (activations.activate(node.op, p) - activations.activate(node.op, other)) / (p - other)
            assert ((slopes - term.center).abs() <= term.radius + 1e-9)[
                :, term.radius.expand(node.shape) > 0
            ].all()


@pytest.mark.parametrize("seed", range(24))
def test_the_form_of_a_random_graph_is_nonnegative(seed):
    graph = next(g for s in itertools.count(100 * seed) if not has_products(g := random_graph(s).graph))
    outputs = {unit.output for unit in constants_with(graph, []).units}
    cuts = [cut for cut in graph.cuts if cut in outputs]
    middle = cuts[len(cuts) // 2]
    sections = [
        Section(start, start, stop) for start, stop in ((0, middle), (middle, cuts[-1])) if start < stop
    ]
    assert least_eigenvalue(graph, sections[seed % 2 : 1 + seed % 4]) > -1e-9


@pytest.mark.parametrize("seed", range(16))
def test_the_form_of_a_random_convnet_is_nonnegative(seed):
    network, handover = random_convnet(seed)
    assert least_eigenvalue(network.graph, [Section(0, handover, network.graph.output.index)]) > -1e-9


ONE_ENTRY = {
    "sum": lambda b, x: b.add(relu(b, b.affine(x, scale=3.0)), b.activation(x, "tanh")),
    "concatenation": lambda b, x: b.concat([relu(b, b.affine(x, scale=3.0)), b.activation(x, "sigmoid")], 0),
    "falling": lambda b, x: b.activation(x, "leaky_relu", -2.0),
    "chain": lambda b, x: b.activation(b.affine(b.length(b.affine(x, scale=0.1)), scale=7.0), "silu"),
    "pool": lambda b, x: b.max_over(b.reshape(relu(b, x), (1, 1, 1)), torch.zeros(3, 2).long(), (3,)),
}


@pytest.mark.parametrize("name", ONE_ENTRY)
def test_the_form_has_no_slack_where_the_block_bound_is_attained(name):
    assert abs(least_eigenvalue(build((1,), ONE_ENTRY[name]).graph, [])) < 1e-9


@pytest.mark.parametrize("gain", [0.0, 1e-30, 1e30])
def test_extreme_constants_have_no_form(gain):
    constants = real_query(mlp([floats([[gain]]), floats([[1.0]])])).constants
    with pytest.raises(ProofFailure, match="quadratic form"):
        constants.form  # noqa: B018


def test_a_constant_group_has_no_form():
    """No step checks its multiplier, so any coefficients would pass."""
    graph = build((2,), lambda b, x: b.custom(x, ops.Custom(0.0, 0.0, "", torch.nn.Identity()), (2,))).graph
    constants = constants_with(build((2,), relu).graph, [Section(0, 0, 1)])
    evidence = replace(constants.proof.evidence, multipliers={"1": floats([1e-9])})
    with pytest.raises(ProofFailure, match="is constant"):
        form_of(graph, constants.units, replace(constants.proof, evidence=evidence, sections=[
            replace(constants.proof.sections[0], nodes=graph.nodes[1:])
        ]))  # fmt: skip


def curve(kind, gain=1.0):
    return build((1,), lambda b, x: b.affine(b.activation(x, kind, *PARAMETERS.get(kind, ())), scale=gain))


@pytest.mark.parametrize("kind", GLOBAL_CURVES)
def test_a_curve_s_least_cost_is_close_below_that_on_a_grid(kind):
    query = real_query(curve(kind))
    op, term = query.graph.nodes[1].op, query.constants.form[1]
    a, anchor, middle, weight, width = randn(5, 300, 1)
    tau, weight, width = (1.2 * torch.rand_like(a) * a.sign().roll(1)).clamp(-1, 1), weight.exp(), width.exp()
    low, high = (middle - width).minimum(anchor), (middle + width).maximum(anchor)
    delta = low + (high - low) * torch.linspace(0, 1, 1001, dtype=torch.float64) - anchor
    rise = activations.activate(op, anchor + delta) - activations.activate(op, anchor) - term.center * delta
    costs = a * (rise - term.radius * tau * delta) + weight * ((term.radius * delta) ** 2 - rise**2)
    least = costs.amin(1, keepdim=True).clamp(max=0)
    found = least_cost(op, term, a, tau, weight, anchor, (middle - width, middle + width))
    assert (found <= least).all()
    assert found.sum() > (1.01 if kind in ("relu", "leaky_relu", "clamp") else 1.6) * least.sum()


def floors(query, x, radius, specs, decisions):
    """For one sample and one margin, and a batch of decisions."""
    count = len(decisions["scale"])
    region = query.region(x.expand(count, *x.shape), x.new_full((count,), radius))
    return margin_floor(query, region, specs.expand(count, -1), decisions)[0]


def on_grid(query, x, radius, scale):
    """The least of the only output plus scale·‖h‖², over steps h within the radius and the domain."""
    line = torch.linspace(-radius, radius, 4001 if len(x) == 1 else 201, dtype=torch.float64)
    steps = torch.cartesian_prod(*[line] * len(x)).view(-1, len(x))
    steps = steps[(steps.norm(dim=1) <= radius) & query.domain.contains(x + steps)]
    return (evaluate(query.graph, x + steps)[:, 0] + scale * steps.square().sum(1)).min()


@pytest.mark.parametrize("gain", [2.0, -2.0])
@pytest.mark.parametrize("kind", GLOBAL_CURVES)
def test_one_neuron_s_best_floor_is_close_below_the_true_one(kind, gain):
    slopes, shares = torch.cartesian_prod(torch.arange(-128, 128), torch.tensor([-128, 32, 64, 96, 127])).T
    chosen = {"slopes/1": slopes[:, None].to(torch.int8), "shares/1": shares[:, None].to(torch.int8)}
    # A small scale lets the input cross the curve's bends, where no linear bound need be exact.
    for x, scale, domain, most in (
        (0.3, 1.5, EVERYWHERE, 0.2),
        (-0.2, 2.5, EVERYWHERE, 0.2),
        (0.1, 1.0, Domain(-0.1, 0.4), 0.3),
        (0.2, 16.0, EVERYWHERE, 0.002),
    ):
        query, x = real_query(curve(kind, gain), domain=domain), floats([x])
        decisions = chosen | {"scale": torch.full((len(slopes),), scale)}
        assert 0 <= on_grid(query, x, 1.5, scale) - floors(query, x, 1.5, floats([1]), decisions).max() < most


GROUPS = {
    "pool": lambda b, x: b.max_over(b.reshape(x, (1, 1, 2)), torch.tensor([[0, 1, 1]]), (1,)),
    "length": lambda b, x: b.length(x),
}


@pytest.mark.parametrize("gain", [2.0, -2.0])
@pytest.mark.parametrize("name", GROUPS)
def test_one_group_s_best_floor_is_the_true_one(name, gain):
    query = real_query(build((2,), lambda b, x: b.affine(GROUPS[name](b, x), scale=gain)))
    (index,), x = query.graph.nonlinear, floats([1.2, 0.9] if gain > 0 or name == "length" else [1.2, -0.9])
    pairs = torch.cartesian_prod(*[torch.linspace(-2.4, 2.4, 49)] * 2)
    chosen = F.pad(pairs, (0, 1)).view(-1, 1, 1, 1, 3) if name == "pool" else pairs
    decisions = {f"coefficients/{index}": chosen, "scale": torch.full((len(pairs),), 1.5)}
    gap = on_grid(query, x, 1.0, 1.5) - floors(query, x, 1.0, floats([1]), decisions).max()
    # The sector of a maximum has slack on the way down from a tie.
    assert 0 <= gap < (0.3 if (name, gain) == ("pool", 2.0) else 1e-3)


def searched(query, x, steps=30):
    """The margins against the nearest rivals, the search's decisions, and the radii that it hopes for."""
    best = BestRadii(query, x, query.classifier.predict(x))
    rows = torch.arange(len(x)), best.by_constants.argmin(1)
    return best.specs[rows], *Iteration(
        query, x, best.specs[rows], best.room[rows], best.by_constants[rows]
    ).run(steps)


def descended(graph, region, specs, scale, steps=15):
    """About the least of each margin plus scale·‖x − x₀‖² in the region."""
    points, least = region.centers, math.inf
    for _ in range(steps):
        points = points.detach().requires_grad_()
        moves = (points - region.centers).flatten(1)
        values = (evaluate(graph, points) * specs).sum(1) + scale * moves.square().sum(1)
        least = values.detach().clamp(max=least)
        moves = moves - torch.autograd.grad(values.sum(), points)[0].flatten(1) / (4 * scale[:, None])
        points = moved_by(region, moves.view_as(points)[None])[0]
    return least


@pytest.mark.parametrize("sections", [None, whole])
@pytest.mark.parametrize("name", NETS)
def test_no_decisions_put_the_floor_above_a_margin(name, sections):
    query = real_query(build(*NETS[name]), sections, Domain(0, 1) if sections else EVERYWHERE)
    x = torch.rand(12, *query.graph.input.shape, dtype=torch.float64)
    specs, decisions, hoped = searched(query, x)
    region, found = query.region(x, 1.1 * hoped.clamp(max=4)), []
    for size in (0, 0.02, 0.3, 3):
        floor, scale = margin_floor(query, region, specs, perturbed(query.graph, decisions, size))
        assert (floor <= descended(query.graph, region, specs, scale, 15 if size < 1 else 1)).all()
        found.append(floor)
    assert (found[0] > 0).any() and found[-1].isfinite().all()


def test_a_ball_domain_narrows_the_floor_as_its_hull_does():
    weights, x = [floats([[3.0, 4.0]])], floats([0.5, 0.0])
    query = real_query(mlp(weights), domain=Domain(center=[0.0, 0.0], within=1))
    floor = floors(query, x, 9.0, floats([1]), {"scale": torch.tensor([0.125])})
    assert -7 + 0.125 * 3.25 - 1e-9 < floor <= -7 + 0.125 * 3.25


def convex_radius(weights, biases, limits, x, spec):
    """With each ReLU's graph relaxed to z ≥ max(p, 0), and its term added to the squared distance."""
    sizes = [len(x), *map(len, biases[:-1])]
    v, ends = cvxpy.Variable(sum(sizes)), [0, *itertools.accumulate(sizes)]
    picks = [torch.eye(ends[-1], dtype=torch.float64)[i:j] for i, j in itertools.pairwise(ends)]
    square, line, constraints = picks[0].T @ picks[0], -2 * x @ picks[0], []
    for weight, bias, limit, before, own in zip(weights, biases, limits, picks, picks[1:], strict=False):
        square += own.T @ ((own - weight @ before) * 4 / limit[:, None])
        line -= (4 * bias / limit) @ own
        constraints += [own.numpy() @ v >= 0, (own - weight @ before).numpy() @ v >= bias.numpy()]
    constraints.append((spec @ weights[-1] @ picks[-1]).numpy() @ v + float(spec @ biases[-1]) <= 0)
    cost = cvxpy.quad_form(v, ((square + square.T) / 2).numpy()) + line.numpy() @ v + float(x @ x)
    return math.sqrt(cvxpy.Problem(cvxpy.Minimize(cost), constraints).solve(solver="CLARABEL"))


def test_a_relu_net_gets_the_optimum_of_its_convex_program():
    weights, biases = random_layers(6, 10, 8, 2)
    query, x = real_query(mlp(weights, biases), whole, steps=30), randn(6, 6)
    labels, limits = (
        query.classifier.predict(x),
        [term.limit for _, term in sorted(query.constants.form.items())],
    )
    specs = query.classifier.margins(labels)[:, 0]
    optimum = floats([convex_radius(weights, biases, limits, *row) for row in zip(x, specs, strict=True)])
    radii = proved_at(query, FORM, x, labels, 1.1 * optimum)
    assert (radii > 0.98 * optimum).all() and (radii < 1.001 * optimum).all()
    assert radii.sum() > 1.1 * BestRadii(query, x, labels).by_constants.sum()


def test_no_perturbed_decisions_reach_the_exact_distance():
    network, x, labels, exact = planar_case(2, 4)
    query, (x, labels, exact) = real_query(network, whole), (torch.cat([t] * 50) for t in (x, labels, exact))
    rivals, (_, decisions, _) = BestRadii(query, x, labels).by_constants.argmin(1), searched(query, x)
    samples, batches = torch.arange(len(x)), []
    for rival in (rivals, 1 - rivals):
        own = perturbed(query.graph, decisions, 0.03) | {"rival": rival}
        batches.append(Proofs(FORM, samples, 1.3 * exact, own))
    radii = proved_radii(query, x, labels, batches)
    assert (radii < exact).all() and radii.any()


@pytest.fixture(scope="module")
def honest():
    """A query with every kind of decision, a sample, its label, and a proof against its only rival."""
    torch.manual_seed(0)

    def body(b, x):
        return dense(b, b.normalize(b.activation(gapped_pool(b, x), "tanh"), 4.0, False), 2)

    query, x = query_of(build((1, 1, 5), body), 2), randn(1, 1, 1, 5)
    _, decisions, hoped = searched(query, x)
    decisions = decisions | {"rival": torch.zeros(1).long()}
    return query, x, query.classifier.predict(x), Proofs(FORM, torch.zeros(1).long(), 1.1 * hoped, decisions)


def proved_with(honest, changes, **fields):
    query, x, labels, proofs = honest
    decisions = {key: value for key, value in (proofs.decisions | changes).items() if value is not None}
    return proved_radii(query, x, labels, [replace(proofs, decisions=decisions, **fields)])


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-44, 0.0, -1.0])
def test_forged_numbers_prove_no_more(honest, number):
    proved = proved_with(honest, {})
    assert proved > 0
    for key, value in honest[3].decisions.items():
        if value.is_floating_point():
            radius = proved_with(honest, {key: torch.full_like(value, number)})
            assert radius < 1e-15 or (key != "scale" and abs(number) <= 1 and radius < proved)


def test_a_radius_stays_within_its_ball(honest):
    small = proved_with(honest, {}) / 2
    assert proved_with(honest, {}, radii=small) == small
    for huge in (1e40, 1e300, math.inf):
        assert proved_with(honest, {}, radii=floats([huge])) == 0


def test_malformed_decisions_are_refused(honest):
    for key, value in honest[3].decisions.items():
        wrong = [value.double(), value[..., None], *([] if key.startswith("shares") else [None])]
        wrong += [value[..., :1]] * key.startswith("slopes")
        for forged in wrong + [value - 1, value + 1] * (key == "rival"):
            with pytest.raises(ProofFailure, match=r"rival|needs"):
                proved_with(honest, {key: forged})


def test_a_repeated_entry_of_a_window_has_no_coefficient(honest):
    key, value = next(item for item in honest[3].decisions.items() if item[1].ndim == 5)
    forged = value.clone()
    forged[..., 0, 2] = math.nan
    assert proved_with(honest, {key: forged}) == proved_with(honest, {})


@pytest.mark.parametrize("change", [{"norm": math.inf}, {"constants": None}])
def test_the_route_needs_l2_and_a_global_bound(honest, change):
    with pytest.raises(ProofFailure, match="L2 radii only"):
        proved_with((replace(honest[0], **change), *honest[1:]), {})


def test_a_proof_serves_only_its_rival():
    query, x = real_query(mlp([floats([[1.0], [0.0], [-1.0]])], [floats([0.0, 0.9, 0.0])])), floats([[1.0]])
    decisions = {"rival": torch.ones(1).long(), "scale": torch.ones(1)}
    proofs = Proofs(FORM, torch.zeros(1).long(), floats([2.0]), decisions)
    radii = ROUTES[FORM].check(query, x, torch.zeros(1).long(), proofs)
    assert radii[0, 0] == 0 and 1 - 1e-9 < radii[0, 1] < 1


def test_the_least_margin_is_kept():
    network = build((1,), lambda b, x: b.activation(x, "sigmoid"))
    query, x = query_of(network, 2), floats([[1.0]])
    radius = proved_at(query, FORM, x, torch.ones(1).long(), floats([2.0]))
    assert 0.998 < radius < 1 - query.classifier.least_margin


@pytest.mark.parametrize("arithmetic", ["float32", "tf32", "bfloat16", "float16"])
def test_each_arithmetic_pays_for_its_rounding(arithmetic):
    """The boundary is at x = 61, and the input alone is rounded by the unit times 64."""
    query = query_of(mlp([floats([[1.0]])] * 2, [floats([-60.0]), floats([-1.0])]), 2, arithmetic)
    radius = proved_at(query, FORM, floats([[63.0]]), torch.ones(1).long(), floats([2.5]))
    assert radius < 2 - 32 * PRECISIONS[arithmetic].unit and (radius > 1.999 or arithmetic != "float32")
