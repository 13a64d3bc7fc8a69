"""Every argument of every aten op that we accept is read, handed on to torch, or known to have no effect."""

import dis
import inspect
from functools import partial

from torch.fx.operator_schemas import get_signature_for_torch_op

from certgsvd.frontends.pytorch import movement, normalization, spatial, upsampling
from certgsvd.frontends.pytorch.lowering import RULES

WITHOUT_EFFECT = {
    # The walker checks the type of each result.
    *("dtype", "half_to_float"),
    # Where and how a tensor is stored, and which kernel runs.
    *(
        "copy",
        "device",
        "layout",
        "memory_format",
        "non_blocking",
        "pin_memory",
        "cudnn_enable",
        "cudnn_enabled",
    ),
    # Only for training, which is refused.
    *("momentum", "generator"),
    # The shapes say the same.
    *("N", "C", "HxW", "enable_gqa"),
    # Only indices tell equal values apart.
    "stable",
    # An Einstein sum's order, which is an assumption where there is a choice.
    "path",
}
# These hand all of their arguments to torch's own op, or to that function.
RERUN = {
    movement._overwrite,
    movement._rearrange,
    movement._rearrange_floats,
    movement._reshape,
    movement._split,
    upsampling._linear,
    upsampling._nearest,
}
PASSED_ON = {spatial._max_pool_with_indices: spatial._max_pool}


def read_by(lower):
    function = lower.func if isinstance(lower, partial) else lower
    if function is normalization._first_of_several:
        function = lower.args[0]
    function = PASSED_ON.get(function, function)
    loaded = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("LOAD")}
    names = {name for entry in loaded for name in (entry if isinstance(entry, tuple) else [entry])}
    return (names | set(function.__code__.co_cellvars)) & set(inspect.signature(function).parameters)


def test_no_argument_is_passed_over():
    unread = {}
    for op, rule in RULES.items():
        (signature,) = get_signature_for_torch_op(op)
        if rule.problem is None:
            inspect.signature(rule.lower).bind(None, **dict.fromkeys(signature.parameters))
            if rule.lower not in RERUN:
                unread[str(op)] = set(signature.parameters) - read_by(rule.lower) - WITHOUT_EFFECT
    assert {op: names for op, names in unread.items() if names} == {"aten.type_as.default": {"other"}}
