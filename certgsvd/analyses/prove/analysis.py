"""From a network and a property to a proof, a counterexample, or the reason for neither."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from certgsvd.analyses.prove.replay import Replay
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.defaults import arithmetic_for
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.graph.ops import Softmax
from certgsvd.core.options import Arithmetic, Progress, silent
from certgsvd.core.radii.classifier import is_sigmoid, last_computed
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.arguments import Model, as_network
from certgsvd.frontends.properties import Property, read_property
from certgsvd.frontends.units import require_unclipped, require_unnormalized
from certgsvd.options import Effort, choose, deadline_after
from certgsvd.runs.connection import devices
from certgsvd.search.crown.domains import refuse_poles
from certgsvd.search.trees.engine import WORK, Limits, decide


@public
@standard_settings()
def prove(
    network: Model,
    claim: Property | str | Path,
    *,
    example: Tensor | None = None,
    effort: str = Effort.BALANCED,
    timeout: float | None = None,
    arithmetic: str | None = None,
    seed: int = 0,
    device: str = "auto",
    ray: str | None = None,
    progress: Progress = silent,
) -> Answer:
    """Prove the property, or find an input on which the original model violates it.

    `claim` is a property or the path of a VNN-LIB file. A proof holds for the real-valued function and for
    execution in `arithmetic`, by default the model's own. `effort` limits the work, unless `timeout` gives
    the seconds that this call may take. `ray` is the address of a Ray cluster that shares out the clauses,
    or "local".
    """
    network = as_network(network, example, claim.low.shape[1:] if isinstance(claim, Property) else None)
    effort, arithmetic = choose(Effort, effort), arithmetic_for(network, arithmetic)
    limits = Limits(work=WORK[effort]) if timeout is None else Limits(deadline=deadline_after(timeout))
    claim = property_for(network, claim)

    def report(doing: str, done: float) -> None:
        progress(f"{doing}: {math.floor(100 * done)}%", done)

    replay = Replay(network, claim, arithmetic)
    statement, on_logits = replay.statement, replay.statement.keeps_classes(network.graph)
    with devices(device, ray) as (own_device, working_device):
        graph = network.graph.to(own_device)
        obligation = statement.obligation(graph, arithmetic, on_logits)
        refuse_poles(graph, obligation.region, arithmetic)
        if ray is None:
            outcome = decide(obligation, replay, limits, seed=seed, progress=report)
        else:
            from certgsvd.runs.clauses import decide_on_cluster

            outcome = decide_on_cluster(obligation, replay, limits, seed, working_device, progress)
    still_open, timed_out = (~outcome.proved).nonzero()[:, 0], time.monotonic() >= limits.deadline
    holds_exactly = False
    if len(still_open) and not (replay.found or timed_out or arithmetic is Arithmetic.REAL):
        # No splitting closes a gap that is smaller than the rounding errors, which may be the cause.
        exactly = decide(
            statement.obligation(graph, Arithmetic.REAL, on_logits),
            replay,
            replace(limits, work=WORK[Effort.FAST]),
            seed=seed,
            progress=lambda doing, done: report(f"Without rounding: {doing}", done),
            clauses=still_open,
        )
        holds_exactly = bool(exactly.proved[still_open].all())
    answer = Answer(
        network,
        claim,
        arithmetic,
        "refuted" if replay.found else "unknown" if len(still_open) else "proved",
        outcome.share if len(still_open) else 1.0,
        outcome.trees,
        on_logits,
        replay.found,
        notes=(*claim.notes, *_notes(network, replay)),
    )
    if answer.verdict != "unknown":
        return answer
    reason, remedies = _on_rounding(arithmetic, holds_exactly, replay.borderline) or _on_limits(
        arithmetic, effort if timeout is None else None, timed_out
    )
    return replace(answer, timed_out=timed_out, reason=reason, remedies=remedies)


def property_for(network: Network, claim: Property | str | Path) -> Property:
    """The property, read if it is a path. One that was made for another model's inputs is refused."""
    if isinstance(claim, str | os.PathLike):
        claim = read_property(claim, network)
    if not isinstance(claim, Property):
        raise InputError(f"give a property or the path of a VNN-LIB file, not a {type(claim).__name__}")
    shape, outputs = tuple(claim.low.shape[1:]), claim.clauses.outputs.shape[2]
    if (shape, outputs) != (network.input_shape, network.output_size):
        raise InputError(
            f"{claim.name} was made for inputs of shape {shape} and {outputs} outputs, but {network.name} "
            f"has {network.input_shape} and {network.output_size}; make it again for this model"
        )
    if claim.dtype not in {torch.float32, *network.dtypes}:
        raise InputError(f"{claim.name} was made for inputs of {claim.dtype}; make it again for this model")
    require_unnormalized(torch.stack([claim.low.min(), claim.high.max()]), network)
    require_unclipped(claim.low.amin(0), claim.high.amax(0), network)
    return claim


def _notes(network: Network, replay: Replay) -> list[str]:
    last, notes = last_computed(network.graph), []
    if isinstance(last.op, Softmax) or is_sigmoid(last):
        ending = "sigmoid" if is_sigmoid(last) else "log-softmax" if last.op.log else "softmax"
        notes.append(f"The model ends in a {ending}, and the property is about its results, not the logits.")
    if replay.found and replay.found.executed:
        notes.append("The counterexample is one only by rounding: exact arithmetic gives an allowed output.")
    return notes


def _on_rounding(
    arithmetic: Arithmetic, holds_exactly: bool, borderline: bool
) -> tuple[str, tuple[str, ...]] | None:
    """Why the verdict is unknown and what would help, if rounding is seen to be the cause."""
    wider = "a property with a wider margin"
    if holds_exactly:
        return (
            f"It holds in exact arithmetic, but the worst case of {arithmetic}'s rounding is not ruled out.",
            ("--arithmetic real, which proves it for the real-valued function alone", wider),
        )
    if borderline:
        return (
            "At some input, the original model and exact arithmetic disagree on whether it holds.",
            (wider,),
        )
    return None


def _on_limits(arithmetic: Arithmetic, effort: Effort | None, timed_out: bool) -> tuple[str, tuple[str, ...]]:
    """The same otherwise. `effort` is None where a timeout took its place."""
    remedies = ["a smaller box of inputs"]
    if arithmetic is not Arithmetic.REAL:
        remedies.append(f"--arithmetic real, to see whether {arithmetic}'s rounding is the cause")
    if timed_out:
        return "The time ran out.", ("a longer --timeout", *remedies)
    if effort is None:
        return "The search could split no further within its memory and precision.", tuple(remedies)
    more = ["--effort thorough"] * (effort is not Effort.THOROUGH)
    return (
        f"The search ended within the limits of the effort {effort}.",
        (*more, "--timeout SECONDS, which lifts the limit on work", *remedies),
    )
