"""SVDNet: a network f = K g that is born decomposed, because g keeps the norm of its input."""

import copy
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.analyses.gsvd.lift import Decomposition, lengths
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import as_batch
from certgsvd.core.options import Progress, silent
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.checkpoints import load_weights
from certgsvd.frontends.data.streams import stacked
from certgsvd.frontends.labels import as_labels
from certgsvd.frontends.pytorch.isolation import private_randomness, summary
from certgsvd.svdnet import file as svdnet_file
from certgsvd.svdnet.training import train
from certgsvd.training.loop import Schedule

DECODER_WIDTHS = (256,)

# A module, or the widths of a ReLU network's layers.
Part = nn.Module | Sequence[int]


class SVDNet(nn.Module):
    """f(x) = K g(x), where K is a matrix and ‖g(x)‖ = ‖x‖ whatever the weights are.

    With e the encoder's output, g(x) = [‖x‖·e; t]/√(1 + ‖e‖²). If `exact`, t = x, and g has a left inverse
    in closed form; K's columns for t are 0, and are not stored. Otherwise t = ‖x‖, and `decoder` learns
    a left inverse; it takes one entry more than e has.
    `encoder` and `decoder` are modules, or widths: those of all layers, and of the hidden layers.
    f maps (batch, *input_shape) to (batch, outputs).
    """

    @public
    def __init__(
        self,
        encoder: Part,
        input_shape: Sequence[int],
        outputs: int,
        *,
        exact: bool = False,
        decoder: Part | None = None,
    ) -> None:
        super().__init__()
        if exact and decoder is not None:
            raise InputError("the exact form has no decoder; drop either decoder or exact=True")
        self.input_shape, self.exact = Builder(tuple(input_shape)).input.shape, exact
        size = math.prod(self.input_shape)
        decoder = DECODER_WIDTHS if decoder is None else decoder
        self._widths = {"encoder": _widths(encoder), "decoder": None if exact else _widths(decoder)}
        self.encoder = encoder if isinstance(encoder, nn.Module) else mlp(size, *encoder)
        features = _dry_run(self.encoder, self.input_shape, "encoder")
        self.code_size = features.shape[1] + (size if exact else 1)
        # If K read the exact form's short tail, any step in K's row space would drown the input in it.
        code = features.shape[1] if exact else self.code_size
        if not 1 <= outputs <= code:
            raise InputError(f"outputs must be from 1 to {code} here, not {outputs}; widen the encoder")
        self.K = nn.Linear(code, outputs, bias=False).to(features)
        self.decoder: nn.Module | None = None
        if not exact:
            self.decoder = (
                decoder if isinstance(decoder, nn.Module) else mlp(code, *decoder, size).to(features)
            )
            if _dry_run(self.decoder, (code,), "decoder").shape[1] != size:
                raise InputError(f"the decoder must turn {code} entries into the input's {size}")

    def forward(self, x: Tensor) -> Tensor:
        return self._read(self.encode(x))

    def _read(self, code: Tensor) -> Tensor:
        return self.K(code[:, : self.K.in_features])

    def encode(self, x: Tensor) -> Tensor:
        """g(x), as (batch, code_size)."""
        length = lengths(x.reshape(len(x), -1).double())
        features = self.encoder(x).reshape(len(x), -1).double()
        # The appended 1 keeps the divisor from 0.
        extended = nn.functional.pad(features, (0, 1), value=1)
        direction = extended / lengths(extended)
        head = (direction * length).to(x)
        if not self.exact:
            return head
        return torch.cat([head[:, :-1], direction[:, -1:].to(x) * x.reshape(len(x), -1)], 1)

    def decode(self, code: Tensor) -> Tensor:
        """The left inverse of g, exact or learned, as (batch, *input_shape)."""
        if self.decoder is not None:
            return self.decoder(code).reshape(len(code), *self.input_shape)
        tail = code[:, -math.prod(self.input_shape) :].double()
        length = lengths(tail)
        x = tail / torch.where(length > 0, length, 1) * lengths(code.double())
        return x.to(code).reshape(len(code), *self.input_shape)

    @public
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        reconstruction: float = 3.0,
        progress: Progress = silent,
        **options: Any,
    ) -> list[float]:
        """Train as a classifier, and return each epoch's mean loss. `options` are the fields of `Schedule`.

        The loss is the cross-entropy, plus `reconstruction` times the decoder's squared error as a share
        of the data's variance. A single output classifies by its sign.
        """
        schedule, weight, (x, y) = public(Schedule)(**options), self.K.weight, stacked(x, y)
        if not 0 <= reconstruction < math.inf:
            raise InputError(f"reconstruction must be a number, 0 or more, not {reconstruction}")
        x = _training_inputs(x, self.input_shape, weight.dtype)
        y = as_labels(y, len(x), max(2, len(weight)))
        variance = float(x.var(0, correction=0).mean()) or 1.0

        def loss(batch: Tensor) -> Tensor:
            inputs = x[batch].to(weight.device)
            code = self.encode(inputs)
            logits = nn.functional.pad(self._read(code), (int(len(weight) == 1), 0))
            total = nn.functional.cross_entropy(logits, y[batch].to(weight.device))
            if self.exact:
                return total
            return total + reconstruction / variance * nn.functional.mse_loss(self.decode(code), inputs)

        return train(self, loss, len(x), schedule, progress)

    def gsvd(self) -> "SVDNetGSVD":
        """The decomposition of a float64 copy of the present weights, in eval mode."""
        if not self.K.weight.isfinite().all():
            raise InputError("K holds a NaN or an infinity, so it has no SVD; train the SVDNet again")
        return SVDNetGSVD(copy.deepcopy(self).double().eval().requires_grad_(False))

    @public
    def save(self, path: str | Path) -> None:
        """Write one .safetensors file. It holds no code: `load` needs again any part that was a module."""
        layout = {"input_shape": self.input_shape, "outputs": self.K.out_features, "exact": self.exact}
        svdnet_file.write(Path(path), layout | self._widths, self.state_dict())

    @classmethod
    def load(
        cls, path: str | Path, encoder: nn.Module | None = None, decoder: nn.Module | None = None
    ) -> "SVDNet":
        """A saved SVDNet, in eval mode. Copies of `encoder` and `decoder` take the stored weights."""
        layout = svdnet_file.read_layout(Path(path))
        parts: dict[str, Any] = {
            "encoder": layout.encoder if encoder is None else encoder,
            "decoder": layout.decoder if decoder is None else decoder,
        }
        for name in ("encoder",) if layout.exact else parts:
            if parts[name] is None:
                raise InputError(
                    f"{path} was saved with its own {name} module, whose code it does not hold; "
                    f"pass --{name} file.py:factory, or {name}= in Python"
                )
        with private_randomness():
            net = cls(
                input_shape=layout.input_shape,
                outputs=layout.outputs,
                exact=layout.exact,
                **copy.deepcopy(parts),
            )
        load_weights(net, Path(path))
        return net.eval()


class SVDNetGSVD(Decomposition):
    """f(x) = UΣv(x), from K = UΣVᵀ and v = Vᵀg. The anchor is 0, and `unlift` is as good as the decoder."""

    reflectors: Tensor
    reflector_scales: Tensor
    turn: Tensor

    def __init__(self, net: SVDNet) -> None:
        K = net.K.weight
        # V = Q·blockdiag(turn, I), with Kᵀ = QR. Q is kept as reflectors, since it can be too large to store.
        reflectors, scales = torch.geqrf(K.T)
        U, sigma, turn = torch.linalg.svd(reflectors[: len(K)].triu().T)
        signs = U.gather(0, U.abs().argmax(0, keepdim=True)).sign()
        sigma = sigma * (sigma > sigma[0] * K.shape[1] * torch.finfo(K.dtype).eps)
        super().__init__(net, K.new_zeros(net.input_shape), U * signs, sigma, slack=0.0)
        self.net = net
        self.register_buffer("reflectors", reflectors)
        self.register_buffer("reflector_scales", scales)
        self.register_buffer("turn", turn.T * signs)

    @property
    def lifted_size(self) -> int:
        return self.net.code_size

    def lift(self, x: Any) -> Tensor:
        """v(x), as (batch, lifted_size), with ‖v(x)‖ = ‖x‖."""
        code = self.net.encode(as_batch(x, self.net.input_shape, "the input").to(self.anchor.device))
        if not code.isfinite().all():
            raise InputError("the encoder overflows at this input, so it cannot be lifted")
        return self._turned(self._reflected(code, back=False), self.turn)

    def unlift(self, v: Any) -> Tensor:
        """The decoding of Vv, as (batch, *input shape)."""
        return self.net.decode(self._reflected(self._turned(self._lifted(v), self.turn.T), back=True))

    def _reflected(self, rows: Tensor, back: bool) -> Tensor:
        head, tail = rows.tensor_split([len(self.reflectors)], 1)
        head = torch.ormqr(self.reflectors, self.reflector_scales, head, left=False, transpose=back)
        return torch.cat([head, tail], 1)

    @staticmethod
    def _turned(rows: Tensor, turn: Tensor) -> Tensor:
        return torch.cat([rows[:, : len(turn)] @ turn, rows[:, len(turn) :]], 1)


def as_decomposition(svd: nn.Module) -> Decomposition:
    if not isinstance(svd, Decomposition | SVDNet):
        raise InputError(f"a {type(svd).__name__} is no GSVD; pass certgsvd.gsvd(network), or an SVDNet")
    return svd.gsvd() if isinstance(svd, SVDNet) else svd


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers from the first width to the last, with a ReLU between each two."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def _widths(part: Part) -> tuple[int, ...] | None:
    if isinstance(part, nn.Module):
        return None
    if not isinstance(part, Sequence) or not all(isinstance(width, int) and width > 0 for width in part):
        raise InputError(f"an encoder or decoder is a module, or widths such as (256, 64), not {part!r}")
    return tuple(part)


def _dry_run(part: nn.Module, shape: tuple[int, ...], name: str) -> Tensor:
    """The part's flat output on two samples. That sizes lazy layers, and leaves running statistics alone."""
    modes = {layer: layer.training for layer in part.modules()}
    like = next(part.parameters(), torch.empty(0))
    try:
        with torch.no_grad():
            return part.eval()(torch.zeros(2, *shape, dtype=like.dtype, device=like.device)).reshape(2, -1)
    except Exception as error:
        raise InputError(
            f"the {name} fails on a batch of shape {(2, *shape)} ({summary(error)}); "
            "it must take that, and return one tensor"
        ) from error
    finally:
        for layer, training in modes.items():
            layer.training = training


def _training_inputs(x: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    x = torch.as_tensor(x).detach()
    if not x.ndim or not len(x):
        raise InputError("there are no samples to train on")
    if x.dtype == torch.uint8:
        raise InputError("the samples are bytes (uint8), and their scale is not known; pass x / 255")
    # In pieces, since the check works in float64.
    return torch.cat([as_batch(piece, shape, "the data").to(dtype) for piece in x.split(1024)])
