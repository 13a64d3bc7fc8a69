"""Fine-tunes a copy of a module against the estimate of its Lipschitz bound."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress
from certgsvd.frontends.data.arrays import Arrays
from certgsvd.frontends.layers import normalizing_constants
from certgsvd.frontends.ports import Ports
from certgsvd.frontends.pytorch.copies import private_copy
from certgsvd.frontends.pytorch.modules import BATCH_NORMS
from certgsvd.frontends.pytorch.ports import OneToOne, one_to_one
from certgsvd.frontends.pytorch.precision import Widened, has_narrow, widen
from certgsvd.training.data import TrainingData
from certgsvd.training.estimate import LipschitzEstimate
from certgsvd.training.loop import Schedule, epochs
from certgsvd.training.tasks import Fit
from certgsvd.training.weights import Checkpoint

Objective = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class Trainer:
    """`network` is the module's. Samples without labels are trained towards what the module makes of them."""

    def __init__(
        self,
        module: nn.Module,
        network: Network,
        ports: Ports,
        fit: Fit,
        logits: bool,
        device: torch.device,
        seed: int,
    ) -> None:
        self.network, self.fit, self.device = network, fit, device
        self.module = private_copy(module).eval()
        self.dtype = widen(self.module, *self.module.parameters())
        learnt = {name for name, weight in module.named_parameters() if weight.requires_grad}
        for name, weight in self.module.named_parameters():
            weight.requires_grad_(name in learnt or not learnt)
        example = torch.zeros(1, *network.input_shape, dtype=self.dtype)
        kind = Widened if has_narrow(network.dtypes) else OneToOne
        ports = one_to_one(self.module, ports, example, kind).ports
        self._original = kind(private_copy(self.module).to(device), ports, self.dtype, device)
        self._trained = kind(self.module.to(device), ports, self.dtype, device)
        options: dict[str, Any] = {"mean": network.mean, "std": network.std, **vars(ports)}
        self.estimate = LipschitzEstimate(self.module, example, seed=seed, logits=logits, **options)
        self._mean, self._std = (
            values.to(device, self.dtype)
            for values in normalizing_constants(network.mean, network.std, network.input_shape)
        )

    def targets(self, batch: Arrays) -> Tensor:
        x, y = batch
        if y is not None:
            return self.fit.targets(y)
        with torch.no_grad():
            return self.fit.predictions(self._outputs(self._original, x))

    def train(
        self,
        objective: Objective,
        data: TrainingData,
        schedule: Schedule,
        kept: Checkpoint,
        progress: Progress,
    ) -> None:
        def loss(batch: Arrays, done: float) -> Tensor:
            outputs = self._outputs(self._trained, batch[0])
            return objective(outputs, self.targets(batch).to(self.device), self.estimate(), done)

        # Dropout stays off: the margins that count are those of the model as it is deployed.
        for layer in self.module.modules():
            if isinstance(layer, BATCH_NORMS) and schedule.batch_size > 1:
                layer.train()
        try:
            with torch.enable_grad():
                for _ in epochs(self.module, loss, data.batches, data.count, schedule, progress):
                    kept.keep(self.module, kept.epochs + 1)
        finally:
            self.module.eval().zero_grad()
            kept.write()

    def _outputs(self, module: nn.Module, x: Tensor) -> Tensor:
        return module((x.to(self.device, self.dtype) - self._mean) / self._std).reshape(len(x), -1)
