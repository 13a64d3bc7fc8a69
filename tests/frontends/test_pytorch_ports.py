"""Models of several inputs or outputs, of token ids, and of transformers."""

import dataclasses
import importlib.util
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import InputError
from certgsvd.cli.groups import Model
from tests.conftest import require


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class Pair(nn.Module):
    def forward(self, image, gain, shift=1.0):
        return image * gain + shift, {"sum": image + gain, "nothing": None}


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 2), nn.Linear(2, 3)

    def forward(self, ids):
        vectors = self.embed(ids) * (ids != 0)[..., None]
        return Result(self.head(vectors.sum(1)), {"vectors": vectors})


class CastsItsIds(Text):
    def forward(self, ids):
        return self.embed(ids.long())


X, GAIN = torch.arange(6.0).view(2, 3), torch.tensor([[2.0, -3.0, 0.5]])


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"fixed": {"gain": GAIN}, "output": "0"}, X * GAIN + 1),
        ({"input": "1", "fixed": {"image": GAIN.double()}, "output": "1.sum"}, X + GAIN),
        ({"input": "shift", "fixed": {"image": GAIN, "gain": GAIN[0]}, "output": "0"}, GAIN * GAIN + X),
    ],
)
def test_one_input_and_one_output_are_chosen(choices, expected):
    network = certgsvd.trace(Pair(), X, **choices)
    assert torch.equal(network(X).float(), expected) and torch.equal(network.original(X), expected)
    assert any("only for the given values" in sentence for sentence in network.graph.assumptions)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({}, "--fix gain=FILE"),
        ({"input": "picture"}, "no input 'picture'; it has 'image', 'gain', 'shift'"),
        ({"input": "gain", "fixed": {"gain": GAIN, "image": GAIN}}, "both fixed and perturbed"),
        ({"fixed": {"gain": GAIN}}, "'0', '1.sum' with --output-name"),
        ({"fixed": {"gain": GAIN}, "output": "logits"}, "no output 'logits'"),
        ({"fixed": {"gain": torch.ones(1, 4)}, "output": "0"}, "--fix"),
    ],
)
def test_a_wrong_choice_is_named(choices, cause):
    with pytest.raises(InputError, match=cause):
        certgsvd.trace(Pair(), X, **choices)


@pytest.mark.parametrize("batch", [1, 2])
def test_an_exported_program_takes_the_command_lines_choices(tmp_path, batch):
    program = torch.export.export(Pair(), (X[:batch].clone(),), {"gain": X[:batch].clone(), "shift": 5.0})
    torch.export.save(program, tmp_path / "pair.pt2")
    np.save(tmp_path / "image.npy", GAIN[0].double().numpy())
    options = {"model": str(tmp_path / "pair.pt2"), "trust_pickle": True, "input": "gain", "output_name": "0"}
    network = Model(**options, fix=[f"image={tmp_path / 'image.npy'}"]).load()
    assert torch.equal(network(X).float(), X * GAIN + 5)
    for fix, cause in [
        ([], "--fix image=FILE"),
        (["image"], "NAME=FILE"),
        (["image=none.npy"], "not a file"),
    ]:
        with pytest.raises(InputError, match=cause):
            Model(**options, fix=fix).load()


@pytest.mark.parametrize("kind", [Text, CastsItsIds])
def test_token_ids_get_the_way_out(kind):
    with pytest.raises(InputError, match="embeddings on, with --input embed --input-shape LENGTH,2"):
        certgsvd.trace(kind(), torch.zeros(1, 3), output="logits" if kind is Text else None)
    with pytest.raises(InputError, match="from the embeddings on"):
        certgsvd.trace(kind(), torch.zeros(1, 3, dtype=torch.int64))


def test_a_text_model_is_certified_from_its_embeddings_on():
    model, ids = Text(), torch.tensor([4, 7, 0])
    choices = {"input": "embed", "fixed": {"ids": ids}, "output": "logits"}
    vectors = model.embed(ids[None])
    network = certgsvd.trace(model, vectors, **choices)
    assert torch.allclose(network(vectors).float(), model(ids[None]).logits, atol=1e-6)
    exact = 2**0.5 * torch.linalg.matrix_norm(model.head.weight.detach().double(), 2)
    assert exact <= certgsvd.lipschitz(network, effort="fast").upper <= 1.001 * exact
    with pytest.raises(InputError, match="--input-shape"):
        certgsvd.trace(model, torch.zeros(1, 5, 2), **choices)


def test_a_transformers_classifier_is_loaded_by_name(tmp_path):
    require(importlib.util.find_spec("transformers"), "transformers is not installed")
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 4, "num_hidden_layers": 1}
    model = ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, **sizes)).eval()
    model.save_pretrained(tmp_path / "whole")
    network, x = certgsvd.load(f"hf:{tmp_path / 'whole'}"), torch.randn(2, 3, 4, 4)
    assert torch.allclose(network(x).float(), model(x).logits, atol=1e-6)

    model.vit.save_pretrained(tmp_path / "headless")
    encoder = certgsvd.load(f"hf:{tmp_path / 'headless'}")
    assert torch.allclose(encoder(x).float(), model.vit(x).last_hidden_state.flatten(1), atol=1e-5)
    shutil.copy(tmp_path / "whole" / "config.json", tmp_path / "headless")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    for folder, cause in [("headless", "would be random"), ("pickled", "safetensors")]:
        with pytest.raises(InputError, match=cause):
            certgsvd.load(f"hf:{tmp_path / folder}")
