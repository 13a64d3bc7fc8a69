"""Which stretches of the graph get which form of ellipsoid, from operation counts and memory alone."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.errors import ProofFailure, UnsupportedModel
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Activation, Add
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.lipschitz.chains import MOST_ENTRIES
from certgsvd.core.lipschitz.rules import feeds_max_pool
from certgsvd.options import Effort
from certgsvd.search.ellipsoids.costs import Cost, check_cost


@dataclass(frozen=True)
class Budget:
    """Work in the units of `costs`, of which two cores do about 6e10 a second."""

    check: Cost
    search_work: float
    columns: int
    most_steps: int
    tolerance: float


BUDGETS = {
    Effort.FAST: Budget(Cost(6e10, 2**24), 6e10, columns=12, most_steps=64, tolerance=4e-3),
    Effort.BALANCED: Budget(Cost(1.5e12, 2**26), 8e11, columns=24, most_steps=1024, tolerance=3e-4),
    Effort.THOROUGH: Budget(Cost(2e13, 3 * 2**25), 8e12, columns=48, most_steps=8192, tolerance=2e-5),
}

# A section ends before it is deeper than this, so that cost grows linearly with depth,
MOST_DEPTH = 48
# and before its block bound leaves 10^±this, so that M stays well within float64's range.
MOST_DECADES = 75

# At any effort, a residual block whose multipliers need no search may cost this much.
MOST_BLOCK_WORK = BUDGETS[Effort.BALANCED].check.work

BLOCKS, FREQUENCY, DENSE = "blocks", "frequency", "dense"


@dataclass
class Segment:
    """The units between two neighbouring cuts, what each form would cost there, and the form chosen."""

    start: int
    units: Sequence[Unit]
    work: dict[str, float]
    form: str = BLOCKS

    @property
    def stop(self) -> int:
        return self.units[-1].output

    @property
    def depth(self) -> int:
        return sum(not unit.nodes[0].is_linear for unit in self.units)


def plan(
    graph: Graph, units: Sequence[Unit], budget: Budget, apart: Collection[Section] = ()
) -> list[Section]:
    """Sections whose checking passes together fit the budget. Unless all is dense, they avoid `apart`."""
    segments = _segments(graph, units)
    for segment in segments:
        segment.form = DENSE
    sections = _sections(segments)
    # Only a whole section's cost knows where a factor spares the full matrix.
    if sum(_work(graph, section, budget.check.entries) for section in sections) <= budget.check.work:
        return sections
    _choose_forms(graph, segments, budget, {section.start for section in apart})
    return [
        section
        for section in _sections(segments)
        if _work(graph, section, budget.check.entries) <= 2 * budget.check.work
    ]


def plan_centred(
    graph: Graph, units: Sequence[Unit], budget: Budget, centred: Collection[int]
) -> list[Section]:
    """The whole graph in dense sections with those nodes `centred`, or nothing if that is too costly.

    Only then does the bound tend to the Jacobian's norm.
    """
    segments = _segments(graph, units)
    for segment in segments:
        segment.form = DENSE
    # Even a lone node gains from its centre.
    sections = _sections(segments) or [Section(0, 0, graph.output.index)]
    work = sum(_work(graph, section, budget.check.entries, centred=centred) for section in sections)
    return sections if work <= budget.check.work else []


def residual_blocks(graph: Graph, units: Sequence[Unit]) -> list[Section]:
    """Each skip around one activation, in the cheaper form that the checking pass has room for."""
    blocks = []
    for segment in _segments(graph, units):
        start, stop = segment.start, segment.stop
        kinds = [type(unit.nodes[0].op) for unit in segment.units]
        if segment.depth == 1 and Activation in kinds and kinds[-1] is Add:
            forms = Section(start, stop, stop), Section(start, start, stop)
            work = {form: _work(graph, form, MOST_ENTRIES) for form in forms}
            if work[cheaper := min(work, key=work.__getitem__)] <= MOST_BLOCK_WORK:
                blocks.append(cheaper)
    return blocks


def _work(
    graph: Graph,
    section: Section,
    most_entries: float,
    continues: bool = False,
    centred: Collection[int] = (),
) -> float:
    try:
        cost = check_cost(relax(graph, section, {}, centred), continues)
    except (ProofFailure, UnsupportedModel):
        return math.inf
    return cost.work if cost.entries <= most_entries else math.inf


def _segments(graph: Graph, units: Sequence[Unit]) -> list[Segment]:
    cuts, segments, first = set(graph.cuts), list[Segment](), 0
    for position, unit in enumerate(units, 1):
        if unit.output in cuts and not feeds_max_pool(graph, unit.nodes[-1]):
            segments.append(Segment(segments[-1].stop if segments else 0, units[first:position], {}))
            first = position
    return segments


def _choose_forms(graph: Graph, segments: list[Segment], budget: Budget, skipped: Collection[int]) -> None:
    """The cheaper form for as many segments as fit, then the dense form from the output backward."""
    for segment in segments:
        start, stop = segment.start, segment.stop
        segment.work = {
            FREQUENCY: _work(graph, Section(start, stop, stop), budget.check.entries),
            DENSE: _work(
                graph, Section(start, start, stop), budget.check.entries, continues=segment.depth > 0
            ),
        }
        if (moving := graph.nodes[start].moving) is not None and 2 * len(moving) <= graph.nodes[start].size:
            # The frequency form takes every entry to move, and block rules do not.
            segment.work[FREQUENCY] = math.inf
        if start in skipped:
            segment.work = dict.fromkeys(segment.work, math.inf)
        segment.form = BLOCKS
    left = budget.check.work
    for segment in sorted(segments, key=lambda s: min(s.work.values()) / max(s.depth, 1)):
        form = min(segment.work, key=segment.work.__getitem__)
        if segment.work[form] <= left:
            segment.form, left = form, left - segment.work[form]
    for before, segment in reversed(list(itertools.pairwise(segments))):
        # A dense segment among frequency ones would end the section.
        if segment.form == FREQUENCY and before.form == DENSE and before.work[FREQUENCY] < math.inf:
            before.form = FREQUENCY
    for segment in reversed(segments):
        extra = segment.work[DENSE] - segment.work.get(segment.form, 0)
        if extra > left:
            break
        segment.form, left = DENSE, left - extra


def _sections(segments: Sequence[Segment]) -> list[Section]:
    runs: list[list[Segment]] = [[]]
    depth, decades = 0, 0.0
    for segment in segments:
        own = compose(segment.units, segment.start)[segment.stop].log10
        depth, decades = depth + segment.depth, decades + own
        turns_back = bool(runs[-1]) and (runs[-1][-1].form, segment.form) == (DENSE, FREQUENCY)
        if segment.form == BLOCKS or turns_back or depth > MOST_DEPTH or not abs(decades) < MOST_DECADES:
            runs.append([])
            depth, decades = segment.depth, own
        if segment.form != BLOCKS and abs(own) < MOST_DECADES:
            runs[-1].append(segment)
        else:
            depth, decades = 0, 0.0
    return [
        _section(run)
        for run in (_trimmed(run, segments) for run in runs)
        if len(run) > 1 or (run and len(run[0].units) > 1)
    ]


def _trimmed(run: list[Segment], segments: Sequence[Segment]) -> list[Segment]:
    """Next to a block rule, a lone nonlinear node gains nothing from an ellipsoid."""
    for end in (0, -1):
        while run and run[end] is not segments[end] and run[end].depth == len(run[end].units):
            run.pop(end)
    return run


def _section(run: Sequence[Segment]) -> Section:
    handover = max((segment.stop for segment in run if segment.form == FREQUENCY), default=run[0].start)
    return Section(run[0].start, handover, run[-1].stop)
