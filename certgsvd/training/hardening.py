"""Fine-tunes a module, and has the analyses certify it before and after on samples that it did not see."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.analyses.lipschitz.analysis import lipschitz
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.radius.analysis import radius
from certgsvd.analyses.radius.defaults import rule_for
from certgsvd.analyses.radius.result import Radii
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, Task, silent
from certgsvd.display import Displayed
from certgsvd.files import check_apart
from certgsvd.frontends.arguments import Inputs, as_domain
from certgsvd.frontends.checkpoints import load_weights
from certgsvd.frontends.layers import Statistics
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.copies import private_copy
from certgsvd.frontends.pytorch.isolation import private_randomness
from certgsvd.frontends.pytorch.modules import trace
from certgsvd.frontends.pytorch.wrappers import unwrapped
from certgsvd.frontends.units import require_unnormalized
from certgsvd.options import Effort, checked_count, checked_number, choose, resolve_device
from certgsvd.training.data import TrainingData
from certgsvd.training.loop import Schedule
from certgsvd.training.objectives import Margins, UnderLimit
from certgsvd.training.tasks import Fit, evident_task
from certgsvd.training.trainer import Objective, Trainer
from certgsvd.training.weights import Checkpoint, check_weights_path, require_other_weights

USUAL_EPOCHS, LEAST_STEPS = 10, 1000
# Of the estimate, wherever its value matters and not just its gradient.
SETTLING_STEPS = 32
# Training aims this far below a limit. If the proof still misses it, a shorter round aims lower.
HEADROOM, MOST_ROUNDS, LATER_SHARE = 0.98, 4, 0.25


@dataclass(frozen=True, eq=False)
class Assessment:
    """A model's proved `bound` and, for an `eps`, its `radii` on the held-out samples.

    `score` is its accuracy on them, or a regression's root mean squared error. `estimate` is not proved.
    """

    bound: LipschitzBound
    radii: Radii | None
    score: float
    estimate: float


@dataclass(frozen=True, eq=False, repr=False)
class Hardened(Displayed):
    """`module` is the trained copy, on the CPU in eval mode, and `after` is about its very weights.

    Unless `labelled`, the original's predictions stood in for labels. `left_out` training samples were
    copies of held-out ones. If `set_aside`, the `held_out` samples were drawn from the training data.
    """

    module: nn.Module
    before: Assessment
    after: Assessment
    task: Task
    eps: float | None
    limit: float | None
    epochs: int
    held_out: int
    set_aside: bool
    left_out: int
    labelled: bool


def schedule_for(epochs: int, batch_size: int, learning_rate: float, seed: int) -> Schedule:
    # The estimate takes the place of weight decay. Its gradient turns quickly, so Adam forgets quickly too.
    return Schedule(epochs, batch_size, learning_rate, weight_decay=0.0, seed=seed, warm_up=0.1, beta2=0.95)


@public
def harden(
    module: nn.Module,
    example: Tensor,
    data: Any,
    *,
    eps: float | None = None,
    limit: float | None = None,
    held_out: Any = None,
    held_out_count: int | None = None,
    task: str | None = None,
    epochs: int | None = None,
    batch_size: int = 256,
    learning_rate: float = 1e-2,
    weight: float = 1.0,
    path: str | Path | None = None,
    load: Callable[[Path | None], Network] | None = None,
    scale: float | None = None,
    layout: str | None = None,
    domain: Inputs = None,
    mean: Statistics = None,
    std: Statistics = None,
    input: str | None = None,
    fixed: Mapping[str, Tensor] | None = None,
    output: str | None = None,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Hardened:
    """Train a copy of the module for L2 radii of `eps`, or for an L2 Lipschitz bound of at most `limit`.

    `data` and `held_out` are each a file, a tuple (x, y), a Dataset or a DataLoader. Without `held_out`,
    `held_out_count` samples are set aside: by default a tenth, up to 1,000. Training is for `weight`·eps, and
    takes 10 `epochs` or as many as make 1,000 steps. With `path`, each epoch's weights are written there, and
    the last are read back to be certified. `domain` and `effort` are for the proofs alone. `example`, `mean`,
    `std`, `input`, `fixed` and `output` are as for `trace`, unless `load` makes the networks to certify: from
    a file of weights, or from None for the original.
    """
    if (eps is None) == (limit is None):
        raise InputError("give one goal: --eps E for radii, or --max L for a Lipschitz bound")
    for option, number in {"--eps": eps, "--max": limit, "--weight": weight}.items():
        if number is not None and not checked_number(number, option):
            raise InputError(f"{option} must be above 0")
    if held_out_count is not None:
        checked_count(held_out_count, "--held-out-count")
    schedule = schedule_for(USUAL_EPOCHS if epochs is None else epochs, batch_size, learning_rate, seed)
    ports, domain = Ports(input, fixed or {}, output), as_domain(domain)
    if not list(module.parameters()):
        raise InputError("harden needs a torch.nn.Module with parameters to train")
    module, kept = unwrapped(module), Checkpoint(None if path is None else check_weights_path(path))
    if kept.path:
        check_apart([kept.path], [Path(own) for own in (data, held_out) if isinstance(own, str | Path)])
        require_other_weights(kept.path, module)

    with private_randomness(seed):
        result = private_copy(module).eval()

        def loaded(weights: Path | None) -> Network:
            return load(weights) if load else trace(result, example, mean=mean, std=std, **vars(ports))

        network = loaded(None)
        stream = TrainingData(data, held_out, held_out_count, network.input_shape, batch_size, scale, layout)
        if epochs is None:
            schedule = replace(schedule, epochs=max(USUAL_EPOCHS, math.ceil(LEAST_STEPS / stream.count)))
        fit = Fit(_task(task, eps, network, *stream.held_out), network.graph)
        trainer = Trainer(module, network, ports, fit, eps is not None, resolve_device(device), seed)
        x, targets = stream.held_out[0], trainer.targets(stream.held_out).cpu()
        options: dict[str, Any] = {"domain": domain, "effort": choose(Effort, effort), "device": device}

        def assessed(own: Network, title: str) -> Assessment:
            work = options | {
                "seed": seed,
                "progress": lambda doing, done: progress(f"{title}: {doing}", done),
            }
            return _assessed(own, trainer, x, targets, eps, limit, work)

        def assessed_anew() -> Assessment:
            if kept.path:
                load_weights(result, kept.path)
            else:
                result.load_state_dict(trainer.module.state_dict())
            return assessed(loaded(kept.path), "After")

        def trained(objective: Objective, plan: Schedule) -> Assessment:
            trainer.train(objective, stream, plan, kept, progress)
            return assessed_anew()

        before = assessed(network, "Before")
        if eps:
            after = trained(Margins(fit, weight * eps, before.estimate), schedule)
        elif limit and before.bound.verdict(limit) != "proved":
            after = _under_limit(
                limit, before, partial(UnderLimit, fit, fit.unit(targets)), schedule, trained
            )
        else:
            kept.keep(trainer.module, 0)
            after = assessed_anew()
    for own, original in zip(result.parameters(), module.parameters(), strict=True):
        own.requires_grad_(original.requires_grad)
    samples = len(x), held_out is None, stream.left_out, stream.held_out[1] is not None
    return Hardened(result, before, after, fit.task, eps, limit, kept.epochs, *samples)


def _under_limit(
    limit: float,
    last: Assessment,
    objective: Callable[[float, float], Objective],
    schedule: Schedule,
    trained: Callable[[Objective, Schedule], Assessment],
) -> Assessment:
    epochs = math.ceil(LATER_SHARE * schedule.epochs)
    later = replace(schedule, epochs=epochs, learning_rate=LATER_SHARE * schedule.learning_rate)
    aim = HEADROOM * limit
    for plan in [schedule, *[later] * (MOST_ROUNDS - 1)]:
        last = trained(objective(aim, last.estimate), plan)
        # The proof may lie well above the estimate, where it cannot afford the whole SDP.
        aim = HEADROOM * limit * last.estimate / last.bound.upper if last.bound.upper else 0
        if last.bound.verdict(limit) == "proved" or not aim:
            break
    return last


def _task(given: str | None, eps: float | None, network: Network, x: Tensor, y: Tensor | None) -> Task:
    require_unnormalized(x, network)
    task = choose(Task, given) if given else Task.CLASSIFY if eps else evident_task(y, network.output_size)
    if eps and task is Task.REGRESSION:
        raise InputError("a regression has no margins; to keep it within D at radius E, give --max D/E")
    if task is not Task.REGRESSION:
        rule_for(network, given, None, x, y is not None)  # It refuses outputs that leave the class in doubt.
    return task


def _assessed(
    network: Network,
    trainer: Trainer,
    x: Tensor,
    targets: Tensor,
    eps: float | None,
    limit: float | None,
    work: dict[str, Any],
) -> Assessment:
    radii = None
    if eps:
        question: dict[str, Any] = {"eps": eps, "eps_only": True, "attack": False, "global_only": True}
        radii = radius(network, x, targets, task=trainer.fit.task, raw_pixels=True, **question, **work)
    with torch.no_grad():
        estimate = float(trainer.estimate(SETTLING_STEPS))
        outputs = torch.cat([network.original(part) for part in x.split(64)])
    score = trainer.fit.score(outputs, targets)
    return Assessment(lipschitz(network, limit=limit, **work), radii, score, estimate)
