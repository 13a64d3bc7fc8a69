"""The onnx package's own test cases for every op that we accept, in every version of it that we accept."""

import pkgutil
import runpy
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx.backend.test.case.node as node_cases
import pytest
import torch
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

import certgsvd
from certgsvd.core.errors import InputError
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.onnx.call import FLAGS, Call
from certgsvd.frontends.onnx.folding import FOLDED_OPS, fold
from certgsvd.frontends.onnx.lowering import LOWERINGS, MISFITS
from certgsvd.frontends.onnx.model_file import OLDEST_OPSET
from tests.frontends.onnx_models import assert_matches_onnxruntime, load, make_model

ACCEPTED = set(LOWERINGS) | FOLDED_OPS
# The package has no case of these that we accept, mostly since we support them only in company.
IN_COMPANY = {
    "Cast": "y = Cast<to=1>(x)",
    "Erf": "e = Erf(x) g = Add(e, one) y = Mul(x, g)",
    "Sign": "s = Sign(x) a = Abs(x) y = Mul(s, a)",
    "Sqrt": "s = Mul(x, x) e = Add(s, one) y = Sqrt(e)",
    "Reciprocal": "s = Mul(x, x) m = ReduceMean(s) e = Add(m, one) q = Sqrt(e) r = Reciprocal(q)"
    " y = Mul(x, r)",
    "IsNaN": "s = Softmax(x) n = IsNaN(s) y = Where(n, one, s)",
    "GlobalLpPool": "y = GlobalLpPool(x)",
    "TopK": "y, i = TopK(x, three)",
}
CONSTANT_RESULTS = {"Constant", "Shape", "Size"}
LEAST_MATCHES = 430
# The onnx package's newest opset is often ahead of onnxruntime.
NEWEST_OPSET = defs.onnx_opset_version() - 1
CASES_FOR_EACH_OLD_VERSION = 2

# No lowering reads these. A node that sets one is refused, and one that does not has the feature off.
UNREAD = {
    "Constant": {"sparse_value", "value_string", "value_strings"},
    **{op: {"activation_alpha", "activation_beta", "clip"} for op in ("RNN", "GRU", "LSTM")},
}
# Integer attributes that count or name something. Any other is a flag.
NUMBERS = {
    "axis", "block_size", "blocksize", "end", "group", "hidden_size", "k", "kv_num_heads", "left_window_size",
    "num_groups", "num_outputs", "output_dtype", "p", "q_num_heads", "qk_matmul_output_mode",
    "right_window_size", "seed", "softmax_precision", "start", "stash_type", "to", "value_int",
}  # fmt: skip


def schemas(op):
    opsets = range(OLDEST_OPSET, defs.onnx_opset_version() + 1)
    found = (defs.get_schema(op, opset) for opset in opsets if defs.has(op, opset))
    return list({schema.since_version: schema for schema in found if not schema.deprecated}.values())


@pytest.fixture(scope="module")
def cases():
    """Running a case module calls `expect` for each of its cases. Running them all would take long."""
    found, wanted = [], {op.lower() for op in ACCEPTED}

    def record(node, inputs, outputs, name, opset_imports=(), **_):
        arrays = [
            numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in (*inputs, outputs[0])
        ]
        if node.op_type in ACCEPTED and all(isinstance(v, np.ndarray | np.generic) for v in arrays):
            opset = opset_imports[0].version if opset_imports else defs.get_schema(node.op_type).since_version
            found.append((name, node, opset, [np.array(array) for array in arrays]))

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(node_cases, "expect", record)
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "").removesuffix("op") in wanted:
                runpy.run_module(f"{node_cases.__name__}.{module.name}")
    return found


def imported(node, opset, inputs, folder):
    """The network with one input of the node as its own and the others as weights, and that input.

    None if it is refused. The replay must not be what refuses it: a ReLU that is off would hide a difference.
    """
    names, constants = list(filter(None, node.input)), list(inputs)
    position = int(node.op_type == "Where")  # Its first input is the condition.
    if not inputs or not (x := constants.pop(position)).size or not np.isfinite(x.astype(float)).all():
        return None
    graph = helper.make_graph(
        [node],
        "case",
        [
            helper.make_tensor_value_info(
                names.pop(position), helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
        ],
        [helper.make_empty_tensor_value_info(next(filter(None, node.output)))],
        [numpy_helper.from_array(array, name) for name, array in zip(names, constants, strict=True)],
    )
    declared = helper.make_opsetid("", min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
    try:
        return load(helper.make_model(graph, opset_imports=[declared]), folder, input_shape=x.shape), x
    except InputError as error:
        assert "imported graph" not in str(error), node
        return None


def assert_close(actual, expected, name, itemsize):
    tolerance = 1e-4 if min(itemsize, expected.itemsize) >= 4 else 2e-2
    assert actual.shape == expected.shape, name
    np.testing.assert_allclose(actual, expected.astype(float), tolerance, tolerance, err_msg=name)


def test_each_case_matches_or_is_refused_and_no_attribute_is_passed_over(cases, monkeypatch, tmp_path):
    matches, read, check = Counter(), defaultdict(set), Call.require_all_read

    def recording(call):
        read[call.node.op_type] |= call._read
        check(call)

    def setting(call, name, *rest, own=Call.setting):
        read[call.node.op_type].add(name)
        return own(call, name, *rest)

    monkeypatch.setattr(Call, "require_all_read", recording)
    monkeypatch.setattr(Call, "setting", setting)
    for name, node, opset, (*inputs, expected) in cases:
        if node.op_type in LOWERINGS and (found := imported(node, opset, inputs, tmp_path)):
            network, x = found
            actual = network(torch.from_numpy(x.astype(np.float64))[None])
            if node.op_type == "LpNormalization" and actual.isnan().any():
                # ONNX puts 0 at the pole, where the function jumps. No analysis may take it in.
                with pytest.raises(InputError, match="must stay away from 0"):
                    certgsvd.lipschitz(network, domain=(x - 1e-3, x + 1e-3), effort="fast")
                actual = actual.nan_to_num(0)
            assert_close(actual.reshape(network.graph.output.shape), expected, name, x.itemsize)
            matches[node.op_type] += 1
    assert matches.total() >= LEAST_MATCHES
    constants = "c = Constant<value_int=1>() s = Shape(x) n = Size(x) k = Max(s, n, c) f = Cast<to=1>(k)"
    load(make_model(f"{constants} y = Add(x, f)", (1, 2, 3)), tmp_path)
    for body in IN_COMPANY.values():
        model = make_model(body, (1, 2, 3), one=1.0, three=[3])
        assert_matches_onnxruntime(load(model, tmp_path), model)
    assert set(matches) | set(IN_COMPANY) == set(LOWERINGS) - CONSTANT_RESULTS

    for op in LOWERINGS:
        declared = [attribute for schema in schemas(op) for attribute in schema.attributes.values()]
        unread = [attribute for attribute in declared if attribute.name not in read[op]]
        assert {attribute.name for attribute in unread} == UNREAD.get(op, set()), op
        assert not any(attribute.required or attribute.default_value.name for attribute in unread), op


def test_each_case_agrees_with_onnxruntime_in_older_versions(cases, tmp_path):
    """A node means something else there, or nothing, so the replay is the judge."""
    accepted = Counter()
    for _, node, opset, (*inputs, _) in sorted(cases, key=lambda case: len(case[1].attribute)):
        for schema in schemas(node.op_type) if node.op_type in LOWERINGS else ():
            key = node.op_type, schema.since_version
            if schema.since_version < opset and accepted[key] < CASES_FOR_EACH_OLD_VERSION:
                accepted[key] += bool(imported(node, schema.since_version, inputs, tmp_path))
    assert sum(map(bool, accepted.values())) >= 100


def test_each_case_folds_to_its_result(cases):
    matched = set()
    for name, node, opset, (*inputs, expected) in cases:
        if node.op_type in FOLDED_OPS | CONSTANT_RESULTS:
            given = iter(inputs)
            operands = [next(given) if own else None for own in node.input]
            call = Call(node, defs.get_schema(node.op_type, opset), name, Builder((1,)), None, operands, [])
            try:
                results = (fold if node.op_type in FOLDED_OPS else LOWERINGS[node.op_type])(call)
            except (InputError, *MISFITS):
                continue
            actual = results[0] if isinstance(results, list) else results
            assert_close(actual.astype(float), expected, name, 4)
            matched.add(node.op_type)
    assert matched == FOLDED_OPS | CONSTANT_RESULTS


def test_every_flag_is_known_as_one():
    declared = (
        attribute for op in ACCEPTED for schema in schemas(op) for attribute in schema.attributes.values()
    )
    assert {a.name for a in declared if a.type.value == AttributeProto.INT} - NUMBERS == FLAGS
