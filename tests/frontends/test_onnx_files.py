"""ONNX files as people save them, and the files and models that must be refused."""

import math

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.frontends.onnx import load_onnx
from certgsvd.frontends.onnx.lowering import LOWERINGS
from tests.frontends.onnx_models import assert_matches_onnxruntime, load, make_model


def dense_model(shape=("N", 6)):
    return make_model("p = Gemm(x, w, b) y = Relu(p)", shape, w=(6, 3), b=(3,))


def saved_with_external_data(folder):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(dense_model(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_corpus_loads_quietly(corpus, capfd):
    networks = [load_onnx(path) for path in corpus.glob("*.onnx")]
    assert networks and not any(network.graph.assumptions for network in networks)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("declared", "written"), [("N", -1), ("N", 1), (1, 1), (3, 3), (3, -1), (8, 8)])
def test_any_batch_gives_the_function_of_one_sample(declared, written, tmp_path, capfd):
    body = "r = Reshape(x, s) y = MatMul(r, w)"
    network = load(make_model(body, (declared, 2, 3), s=[written, 6], w=np.eye(6, dtype="f")), tmp_path)
    x = torch.randn(5, 2, 3)
    assert torch.equal(network(x), x.flatten(1).double())
    assert torch.equal(network.original(x), x.flatten(1))
    assert capfd.readouterr() == ("", "")


def test_model_without_a_batch_axis(tmp_path):
    assert load(make_model("y = MatMul(w, x)", (6,), w=(2, 6)), tmp_path).input_shape == (6,)
    network = load(make_model("y = MatMul(w, x)", (6, 3), w=(2, 6)), tmp_path, input_shape=(6, 3))
    assert (network.input_shape, network.output_size) == ((6, 3), 6)


def test_open_sizes_need_an_input_shape_that_fits(tmp_path):
    model = make_model("y = Conv(x, w)", ("N", 3, "H", "W"), w=(2, 3, 3, 3))
    assert_matches_onnxruntime(load(model, tmp_path, input_shape=(3, 5, 4)), model)
    for shape in (None, (1, 5, 4), (3, 5), (1, 3, 5, 4), (3, 2, 2), (3, 10**6, 10**6)):
        with pytest.raises(InputError, match="--input-shape"):
            load(model, tmp_path, input_shape=shape)


def test_normalization_is_in_the_graph_and_in_the_original(tmp_path):
    network = load(make_model("y = Identity(x)", ("N", 2, 3)), tmp_path, mean=[1.0, 2.0], std=[4.0])
    expected = [[1.0] * 3 + [0.75] * 3]
    assert network(torch.full((1, 2, 3), 5.0)).tolist() == expected
    assert network.original(torch.full((1, 2, 3), 5.0)).tolist() == expected


@pytest.mark.parametrize("element", ["float16", "bfloat16", "double"])
def test_weights_of_every_float_type_are_exact(element, tmp_path):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element.upper()))
    weight = np.random.default_rng(0).normal(size=(2, 3, 2, 2)).astype(dtype)
    network = load(make_model("c = Conv(x, w) y = Relu(c)", ("N", 3, 4, 4), 22, element, w=weight), tmp_path)
    (conv,) = (node.op for node in network.graph.nodes if isinstance(node.op, ops.Conv))
    assert np.array_equal(conv.weight, weight.astype(np.float64))
    assert network.dtypes == {getattr(torch, element)}


def test_half_weights_cast_to_float_need_no_assumption(tmp_path):
    model = make_model("v = Cast<to=1>(w) y = Mul(x, v)", ("N", 2), w=np.array([0.1, 3], np.float16))
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert not network.graph.assumptions


def test_weights_listed_as_inputs_and_unused_nodes(tmp_path):
    model = dense_model()
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, (6, 3)))
    model.graph.node.append(helper.make_node("Tan", ["x"], ["unused"]))
    assert_matches_onnxruntime(load(model, tmp_path), model)


def test_local_functions_are_inlined(tmp_path):
    model = make_model("y = local.Block(x)", ("N", 6))
    body, opsets = [helper.make_node("Tanh", ["a"], ["b"])], list(model.opset_import)
    model.functions.append(helper.make_function("local", "Block", ["a"], ["b"], body, opsets))
    model.opset_import.add(domain="local", version=1)
    assert_matches_onnxruntime(load(model, tmp_path), model)


def test_layer_names(tmp_path):
    names = {
        "/layer1/layer1.0/conv1/Conv": "layer1.0.conv1",
        "/layer1/layer1.0/relu/Relu": "layer1.0.relu",
        "/layer1/layer1.0/relu/Relu_1": "layer1.0.relu_2",
        "/layer1/layer1.0/Tanh": "layer1.0.tanh",
        "/Tanh": "Tanh",
        "": "Tanh_1",
        "fc\x1b": "fc_",
    }
    model = make_model("y = Identity(x)", ("N", 6))
    tensors = ["x", *"abcdef", "y"]
    del model.graph.node[:]
    model.graph.node.extend(
        helper.make_node("Tanh", [a], [b], name)
        for a, b, name in zip(tensors, tensors[1:], names, strict=False)
    )
    assert [node.name for node in load(model, tmp_path).graph.nodes[2:]] == list(names.values())


def test_external_data_loads_from_the_models_folder(tmp_path):
    path = saved_with_external_data(tmp_path / "model")
    assert_matches_onnxruntime(load_onnx(path), dense_model())
    path.with_name("weights").rename(path.with_name("real"))
    path.with_name("weights").symlink_to("real")
    assert_matches_onnxruntime(load_onnx(path), dense_model())


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(route, tmp_path):
    path = saved_with_external_data(tmp_path / "model")
    outside = path.with_name("weights").rename(tmp_path / "weights")
    path.with_name("link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"relative": "../weights", "absolute": str(outside)}.get(route, route)
    with pytest.raises(InputError, match="outside the model's folder"):
        load(model, path.parent)


def test_short_or_missing_external_data_is_refused(tmp_path):
    path = saved_with_external_data(tmp_path / "model")
    path.with_name("weights").write_bytes(b"1234")
    with pytest.raises(InputError, match="copy that file"):
        load_onnx(path)
    path.with_name("weights").unlink()
    with pytest.raises(InputError, match="copy that file"):
        load_onnx(path)


def test_files_that_are_not_whole_models_are_refused(tmp_path):
    whole, path = dense_model().SerializeToString(), tmp_path / "model.onnx"
    for content in (*(whole[:length] for length in range(len(whole))), b"PK\x03\x04", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"model\.onnx"):
            load_onnx(path)
    for absent, cause in ((tmp_path / "absent.onnx", "not a file"), (tmp_path, "is a folder")):
        with pytest.raises(InputError, match=cause):
            load_onnx(absent)


BRANCH = "g () => (float[] z) { z = Relu(x) }"
STATISTICS = "(x, c, c, c, c)"
REFUSED_LAYERS = {
    "y = Tan(x)": "Tan is not supported",
    "y = custom.Relu(x)": "domain 'custom'",
    f"y = If<then_branch={BRANCH}, else_branch={BRANCH}>(yes)": "control flow",
    "y = Relu<slope=2.0>(x)": "attribute 'slope'",
    "y = Relu(x, c)": "input 'c'",
    "y = LeakyRelu<alpha=2>(x)": "attribute 'alpha'",
    "y = Softmax<axis=4>(x)": "no axis 4",
    "y = Sign(x)": "jumps",
    "y = Pow(x, c)": "exponent",
    "n = Neg(inf) y = Add(x, n)": "no Softmax follows",
    "n = Neg(inf) m = Add(x, n) y = Softmax(m)": "keep an entry",
    "n = IsNaN(x) y = Where(n, zero, x)": "only after a Softmax",
    "y, i = TopK(x, pair)": "up to its scores",
    "y = Erf(x)": "only in a GELU",
    "e = Erf(x) g = Add(e, one) p = Mul(x, g) y = Add(p, g)": "only in a GELU",
    "y = PRelu(x, x)": "make it a constant",
    "y = Div(x, zero)": "divides by zero",
    "y = Add(x, nan)": "NaN or infinite",
    "y = Mul(x, inf)": "NaN or infinite",
    "y = Max(x, inf)": "no finite value",
    "y = Clip(x, one, zero)": "lower limit",
    "y = Add(x, c)": "do not broadcast",
    "y = Conv(x, c)": "--input-shape",
    "y = Gather<axis=1>(x, huge)": "does not fit",
    "y = Tile(x, huge)": "past the limit",
    "k = ConstantOfShape(huge) y = Add(x, k)": "past the limit",
    "y = MaxPool<kernel_shape=[2, 2], strides=[0, 1]>(x)": "must be positive",
    f"y, m, v = BatchNormalization<training_mode=1>{STATISTICS}": "eval mode",
    "y = Dropout(x, one, yes)": "eval mode",
    "y = Cast<to=7>(x)": "converts to int64",
    "h = Cast<to=10>(x) y = Cast<to=1>(h)": "rounds",
    'y = Resize<mode="cubic">(x, "", scales)': "mode = 'cubic'",
    "p, i = MaxPool<kernel_shape=[2, 2]>(x) y = Cast<to=1>(i)": "side output",
    "y = Relu(c)": "does not depend",
    "y = Softmax<axis=0>(x)": "mixes the samples",
    "y = ReduceSum(x)": "mixes the samples",
    "m = ReduceMean(x, first) y = Sub(x, m)": "mixes the samples",
}


@pytest.mark.parametrize(("body", "cause"), REFUSED_LAYERS.items())
def test_refusal_names_the_layer_and_the_cause(body, cause, tmp_path):
    model = make_model(
        body, ("N", 2, 4, 4), c=[1.0, 2.0], zero=0.0, one=1.0, nan=math.nan, inf=math.inf, yes=True,
        first=[0], last=[3], pair=[2], huge=[10**4] * 4, scales=[1.0, 1.0, 2.0, 2.0],
    )  # fmt: skip
    with pytest.raises(UnsupportedModel, match=cause) as refusal:
        load(model, tmp_path)
    assert refusal.value.layer.removesuffix("_1") in {node.op_type for node in model.graph.node}


def test_mixing_is_found_in_a_fixed_batch_and_blamed_on_the_first_such_layer(tmp_path):
    with pytest.raises(UnsupportedModel, match="'Softmax_1': it mixes"):
        load(make_model("r = Tanh(x) s = Softmax<axis=0>(r) y = Relu(s)", (3, 6)), tmp_path)


def test_training_batch_norm_of_old_opsets_is_refused(tmp_path):
    model = make_model(f"y, m, v, n, u = BatchNormalization{STATISTICS}", ("N", 2), 9, c=[1.0, 2.0])
    with pytest.raises(UnsupportedModel, match="eval mode"):
        load(model, tmp_path)


def test_models_that_are_not_one_real_function_are_refused(tmp_path):
    two_inputs, two_outputs, short_weight = dense_model(), dense_model(), dense_model()
    two_inputs.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, (1,)))
    two_inputs.graph.node[0].input[1] = "mask"
    two_outputs.graph.output.append(helper.make_empty_tensor_value_info("p"))
    short_weight.graph.initializer[0].raw_data = b"1234"
    for model, cause in (
        (two_inputs, "--fix mask=FILE"),
        (two_outputs, "2 outputs"),
        (short_weight, "'w' is damaged"),
        (make_model("y = Abs(x)", ("N", 6), element="int64"), "not floating-point"),
        (make_model("y = Abs(x)", ("N", 6), opset=7), "opset 7"),
        (make_model("y = Abs(x)", ("N", 6), opset=999), "opset 999"),
    ):
        with pytest.raises(InputError, match=cause):
            load(model, tmp_path)


def test_an_import_that_differs_from_onnxruntime_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Relu", lambda call: call.builder.activation(call.x, "leaky_relu", 0.01))
    with pytest.raises(InputError, match="differs from the original"):
        load(dense_model(), tmp_path)


def test_rounding_that_cancellation_amplifies_is_not_a_difference(tmp_path):
    network = load(make_model("a = Add(x, big) y = Sub(a, big)", ("N", 6), big=4096.0), tmp_path)
    assert network(torch.ones(1, 6)).tolist() == [[1.0] * 6]
