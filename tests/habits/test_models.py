"""scikit-learn's exports, .nnet files, encoders and channels-last inputs, each against its own library."""

import re

import numpy as np
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import certgsvd
from certgsvd import InputError, Property

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FAST = {"effort": "fast"}
X = (np.random.default_rng(0).normal(size=(60, 3)) * [1, 10, 3] + 5).astype(np.float32)


def exported(estimator, classes, folder):
    y = np.array(classes)[((X - 5) / [1, 10, 3])[:, : len(classes)].argmax(1)]
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, y)
    (folder / "model.onnx").write_bytes(to_onnx(pipeline, X[:1]).SerializeToString())
    return pipeline, folder / "model.onnx", y


def mlp():
    return MLPClassifier(hidden_layer_sizes=(6,), solver="lbfgs", max_iter=20, alpha=1, random_state=0)


@pytest.mark.parametrize(
    ("estimator", "classes"),
    [
        (mlp(), [1, 2, 3]),
        (mlp(), ["no", "yes"]),
        (LogisticRegression(), [2, 1, 7]),
        (LogisticRegression(), [-1, 1]),
    ],
)
def test_a_radius_is_about_the_label_that_scikit_learn_predicts(estimator, classes, tmp_path):
    pipeline, path, y = exported(estimator, classes, tmp_path)
    net, x, y = certgsvd.load(path), X[:8], y[:8]
    radii, predicted = certgsvd.radius(net, x, y, **FAST), pipeline.predict(x)
    assert [radii.classes[place] for place in radii.predicted] == list(map(str, predicted))
    assert radii.correct.tolist() == (predicted == y).tolist() and radii.mean_radius > 0
    steps = (radii.counterexamples - radii.x)[radii.correct]
    shares, own = (radii.radius / radii.attack_radius)[radii.correct, None], radii.x[radii.correct]
    assert (pipeline.predict((own + 0.999 * shares * steps).numpy()) == y[predicted == y]).all()
    assert (pipeline.predict((own + 1.001 * steps).numpy()) != y[predicted == y]).all()
    decision = certgsvd.testing.assert_certified(net, x, predicted, eps=1e-4, **FAST)
    assert torch.equal(decision.evidence.label, radii.predicted)


def test_labels_that_could_be_places_or_classes_are_classes(tmp_path):
    pipeline, path, _ = exported(mlp(), [1, 2, 3], tmp_path)
    with pytest.raises(InputError, match="has the label 0, but the model's classes are '1', '2', '3'"):
        certgsvd.radius(path, X[:2], [1, 0])
    assert certgsvd.guided_attack(certgsvd.load_bare(path), X[:2], [1, 3], queries=50).label.tolist() == [
        0,
        2,
    ]
    probabilities = certgsvd.load(path, output="output_probability")
    assert np.allclose(probabilities(torch.from_numpy(X)), pipeline.predict_proba(X), atol=1e-5)
    assert probabilities.classes == (1, 2, 3)


def test_a_regression_loads_and_a_tree_does_not(tmp_path):
    pipeline, path, _ = exported(LinearRegression(), [0.5, 2.0], tmp_path)
    assert np.allclose(certgsvd.load(path)(torch.from_numpy(X))[:, 0], pipeline.predict(X), atol=1e-5)
    with pytest.raises(InputError, match="TreeEnsembleClassifier is not supported"):
        certgsvd.load(exported(DecisionTreeClassifier(), [0, 1], tmp_path)[1], output="output_probability")


NNET = """// Two inputs, a layer of two neurons, and one output.
2,2,1,2,
2,2,1,
0,
100,-1,
200,1,
150,0,7,
100,2,10,
1.0,2.0,
-3e0,0.5,
0.25,
-0.125,
2,-1,
0.5,
"""


def test_an_nnet_file_clips_normalises_and_scales_back(tmp_path):
    (path := tmp_path / "model.nnet").write_text(NNET)
    x = torch.tensor([[120, 0.5], [900, -0.25], [0, -7]], dtype=torch.float64)
    inner = (
        x.clamp(x.new_tensor([100, -1]), x.new_tensor([200, 1])) - x.new_tensor([150, 0])
    ) / x.new_tensor([100, 2])
    hidden = (inner @ x.new_tensor([[1, 2], [-3, 0.5]]).T + x.new_tensor([0.25, -0.125])).relu()
    y = hidden @ x.new_tensor([[2], [-1]]) + 0.5
    net, layers = (
        certgsvd.load(path),
        certgsvd.load(path, input="normalized_input", output="normalized_output"),
    )
    assert torch.allclose(net(x), 10 * y + 7) and torch.allclose(layers(inner), y)
    assert certgsvd.prove(net, Property.of(net, (-1e3, 1e3), safe=lambda _, y: y[0] <= 47.1))
    for ask in (
        lambda: certgsvd.prove(net, Property.of(net, (-0.5, 0.5), safe=lambda _, y: y[0] <= 99)),
        lambda: certgsvd.lipschitz(net, domain=(-0.5, 0.5)),
        lambda: certgsvd.radius(net, inner, threshold=7),
    ):
        with pytest.raises(InputError, match="--input normalized_input"):
            ask()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0.25,", "0,25,", "line 11 must hold a bias"),
        ("1.0,", "nan,", "line 9"),
        ("-1,\n0.5,\n", "-1,\n", "ends before a bias of layer 2"),
        ("-1,\n0.5,\n", "-1,\n0.5,\n1,\n", "follows the last layer"),
        ("\n0,\n", "\n1,\n", "symmetry"),
        ("100,2,10", "100,0,10", "a range is 0"),
        ("2,2,1,2", "2,3,1,2", "do not start with 3 inputs"),
    ],
)
def test_a_damaged_nnet_file_is_refused(old, new, cause, tmp_path):
    (tmp_path / "model.nnet").write_text(NNET.replace(old, new))
    with pytest.raises(InputError, match=cause):
        certgsvd.load(tmp_path / "model.nnet")


def test_a_mean_goes_along_the_last_axis_where_only_that_fits():
    x, mean, std = torch.rand(2, 4, 5, 3), torch.tensor([0.1, 0.2, 0.3]), [1, 2, 4]
    net = certgsvd.trace(nn.Flatten(), x, mean=mean, std=std)
    assert torch.allclose(net(x).float(), ((x - mean) / torch.tensor(std)).flatten(1), atol=1e-6)
    for shape, options in (((4, 3, 3), {"mean": mean}), ((4, 5, 3), {"mean": mean, "std": [1] * 4})):
        with pytest.raises(InputError, match="--mean and --std need"):
            certgsvd.trace(nn.Flatten(), torch.zeros(1, *shape), **options)


SMALL = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}


def test_a_text_encoder_is_taken_from_its_embeddings_on(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **SMALL)).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=re.escape("--input-shape TOKENS,4")):
        certgsvd.load(f"hf:{tmp_path}")
    net, ids = certgsvd.load(f"hf:{tmp_path}", input_shape=(3, 4)), torch.tensor([[1, 5, 2]])
    wanted = model.bert(ids).last_hidden_state.flatten(1)
    assert torch.allclose(net(model.get_input_embeddings()(ids)).float(), wanted, atol=1e-4)
    assert "The input is 'inputs_embeds'." in net.graph.assumptions


def test_an_image_encoder_is_taken_from_its_pixels_on(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.ViTModel(transformers.ViTConfig(image_size=4, patch_size=2, **SMALL)).eval()
    model.save_pretrained(tmp_path)
    net, x = certgsvd.load(f"hf:{tmp_path}", output="pooler_output"), torch.rand(2, 3, 4, 4)
    assert torch.allclose(net(x).float(), model(x).pooler_output, atol=1e-5)
