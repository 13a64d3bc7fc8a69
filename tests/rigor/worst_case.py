"""Arithmetic that errs about as much as proofs/rounding.md allows. Real kernels err far less."""

import torch
from torch.overrides import TorchFunctionMode

from tests.rigor.exact import floats

ROUNDOFF = 2.0**-53
SUMS = {"sum", "matmul"}
FUNCTIONS = {"exp", "expm1", "log", "tanh", "erfc", "sigmoid"}


class Erring(TorchFunctionMode):
    """Moves each float64 sum, matrix product and library function to one side.

    A sum of n terms may err by n roundings. It gets under half of that, besides its real error.
    """

    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.baddbmm_ and not kwargs:
            return args[0].add_(self.__torch_function__(torch.matmul, types, args[1:]))
        result, name = function(*args, **(kwargs or {})), function.__name__
        if not torch.is_tensor(result) or result.dtype not in (torch.float64, torch.complex128):
            return result

        def again(change):
            return function(*(change(x) if torch.is_tensor(x) else x for x in args), **(kwargs or {}))

        if name in SUMS:
            roundings = (again(lambda x: (x != 0).double()) / 2 - 4).relu()
            return result + self.sign * ROUNDOFF * roundings * again(torch.abs)
        if name == "logsumexp":
            return result + self.sign * ROUNDOFF * (14 + args[0].shape[args[1]] / 2)
        return result + self.sign * 12 * ROUNDOFF * result.abs() if name in FUNCTIONS else result


def lossy(builder, x, gap=0.0):
    """Layers on one entry whose gain is gap + 2⁻⁵⁴. Float64 finds `gap`, forwards or backwards."""
    factor = 1 + 2.0**-27
    x = builder.dense(x, floats([[1.0], [1.0]]))
    x = builder.dense(x, floats([factor, 1.0]).diag())
    x = builder.dense(x, floats([factor, 1 + 2.0**-26 - gap]).diag())
    return builder.dense(x, floats([[1.0, -1.0]]))
