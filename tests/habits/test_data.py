"""Samples as people hold them: Datasets, DataLoaders, lists and folders of images."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from typer.testing import CliRunner

import certgsvd
from certgsvd import InputError
from certgsvd.cli import app
from certgsvd.frontends import spool

FAST = {"effort": "fast", "attack": False}
EXAMPLE = str(Path(certgsvd.__file__).parents[1] / "examples" / "fashion_mlp.onnx")


def test_every_form_gives_the_same_samples_and_labels(net, x, radii):
    y = torch.tensor([0, 1, 2, 0, 1, 2])
    pairs = TensorDataset(x, y)
    labelled = [
        pairs,
        DataLoader(pairs, batch_size=4),
        DataLoader(pairs, batch_size=1),
        DataLoader(pairs, batch_size=None),
        [(sample.tolist(), int(label)) for sample, label in pairs],
        ({"pixel_values": sample, "label": label} for sample, label in pairs),
        TensorDataset(x, nn.functional.one_hot(y)),
    ]
    alone = [list(x), list(x.numpy()), list(x.split(4)), x.tolist(), TensorDataset(x), DataLoader(x, 4)]
    for data, labels in [*((data, None) for data in labelled), *((data, y) for data in alone)]:
        found = certgsvd.radius(net, data, labels, **FAST)
        assert torch.equal(found.x, x.double()) and torch.equal(found.label, y) and found.labelled
    assert torch.equal(certgsvd.radius(net, pairs, ignore_labels=True, **FAST).label, radii.predicted)
    assert len(certgsvd.radius(net, x[0], **FAST).x) == 1
    assert not certgsvd.radius(net, TensorDataset(x, x), task="regression", tolerance=1, **FAST).labelled


def test_black_boxes_take_a_loader(module, x):
    loader = DataLoader(TensorDataset(x, torch.arange(6) % 3), 4)
    ours, theirs = (
        certgsvd.guided_attack(module, *data, queries=50) for data in ([loader], [x, torch.arange(6) % 3])
    )
    assert torch.equal(ours.label, theirs.label) and torch.equal(ours.distance, theirs.distance)


def test_names_come_from_a_data_set_only_where_they_fit_its_labels(module, net, x):
    pairs = TensorDataset(x, torch.zeros(6, dtype=torch.int64))
    pairs.classes = ["ant", "bee", "cat"]
    assert certgsvd.radius(module, DataLoader(Subset(pairs, [1, 2])), **FAST).classes == ("ant", "bee", "cat")
    pairs.target_transform = abs
    assert certgsvd.radius(net, pairs, **FAST).classes is None
    pairs.target_transform, pairs.classes = None, ["ant", "bee"]
    assert certgsvd.radius(net, pairs, **FAST).classes is None


WRONG = {
    "the labels would not match": lambda x: {"x": DataLoader(x, shuffle=True), "y": [0] * 6},
    "an eps for each would not match": lambda x: {"x": DataLoader(x, shuffle=True), "eps": [1] * 6},
    "its own labels": lambda x: {"x": [(x[0], 1)], "y": [0]},
    "others have none": lambda x: {"x": [(x[0], 1), x[1]]},
    "3 parts": lambda x: {"x": TensorDataset(x, x, x)},
    "no samples": lambda x: {"x": []},
    "shape (3,) per sample": lambda x: {"x": [x[0], x[1, :3]]},
    "shape (2,) per sample": lambda x: {"x": x[:2, :2]},
    "PIL images": lambda x: {"x": [(Image.new("L", (2, 2)), 0)]},
    "uint8": lambda x: {"x": [x[0].byte()]},
    "a label must be": lambda x: {"x": [(x[0], "cat")]},
}


@pytest.mark.parametrize("cause", WRONG)
def test_data_that_could_be_misread_is_refused(cause, net, x):
    with pytest.raises(InputError, match=re.escape(cause)):
        certgsvd.radius(net, **WRONG[cause](x))


def test_samples_in_a_temporary_file_give_the_same_certificate(net, x, radii, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 40)
    monkeypatch.setattr(spool, "PIECE_ENTRIES", 8)
    found = certgsvd.radius(net, iter(x), effort="fast", classes=radii.classes)
    assert len(spool._mappings) >= 2 and found.certificate().document == radii.certificate().document


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_rows():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    rows, before = spool.Spool(), resident()
    for number in range(160):
        rows.append(torch.full((1, 2**18), float(number)))
    seen = [(float(piece.max()), resident()) for piece in spool.pieces(rows.joined())]
    assert seen[-1][0] == 159 and max(size for _, size in seen) - before < 80 * 2**20


def write(folder, names, size=(9, 8), mode="RGB"):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).convert(mode).save(folder / name)
    return folder


def test_a_folder_is_read_as_torchvision_reads_it(tmp_path):
    vision = pytest.importorskip("torchvision")
    write(tmp_path, ["dog/b.JPG", "dog/a.png", "dog/old/c.bmp", "Zebra/1.webp", "cat/10.tif", "cat/9.ppm"])
    for mode in ("P", "RGBA", "L", "1"):
        write(tmp_path, [f"cat/{mode}.png"], mode=mode)
    (tmp_path / "dog" / "notes.txt").write_text("not an image")
    steps = vision.transforms
    for shape, first in (((3, 9, 8), []), ((9, 8, 3), []), ((216,), []), ((1, 9, 8), [steps.Grayscale()])):
        theirs = vision.datasets.ImageFolder(tmp_path, steps.Compose([*first, steps.ToTensor()]))
        wanted, ours = torch.stack([image for image, _ in theirs]), certgsvd.read_data(tmp_path, shape)
        assert torch.equal(ours.x, (wanted.movedim(1, -1) if shape[0] == 9 else wanted).reshape(-1, *shape))
        assert ours.y.tolist() == theirs.targets and list(ours.classes) == theirs.classes
    assert certgsvd.read_data(tmp_path, (3, 9, 8), limit=4).y.tolist() == [0, 1, 1, 2]


def test_numbered_subfolders_are_those_classes(tmp_path):
    write(tmp_path, ["10/a.png", "2/a.png", ".ipynb_checkpoints/a.png"])
    (tmp_path / "3").mkdir()
    samples = certgsvd.read_data(tmp_path, (3, 9, 8), scale=1)
    assert samples.y.tolist() == [10, 2] and samples.classes is None and samples.x.max() > 250
    assert certgsvd.read_data(tmp_path / "2", (3, 9, 8)).y is None


FOLDERS = {
    "9 pixels high and 8 wide": lambda folder: write(folder, ["0/a.png"]),
    "2 subfolders and the model has 10": lambda folder: write(folder, ["a/a.png", "b/a.png"], (28, 28)),
    "the same class number": lambda folder: write(folder, ["1/a.png", "01/a.png"]),
    "beside the classes": lambda folder: write(folder, ["1/a.png", "b.png"]),
    "no image in it": lambda folder: None,
    "damaged": lambda folder: (folder / "a.png").write_text("text"),
    "more than 8 bits": lambda folder: Image.new("I;16", (28, 28)).save(folder / "a.png"),
}


@pytest.mark.parametrize("cause", FOLDERS)
def test_a_folder_that_could_be_misread_is_refused(cause, tmp_path):
    FOLDERS[cause](tmp_path)
    with pytest.raises(InputError, match=cause):
        certgsvd.radius(EXAMPLE, tmp_path)


def test_a_mean_in_bytes_does_not_meet_pixels_from_0_to_1(tmp_path):
    with pytest.raises(InputError, match="--scale 1"):
        certgsvd.radius(certgsvd.load(EXAMPLE, mean=127.5), write(tmp_path, ["0/a.png"], (28, 28)))


def test_a_folders_names_reach_the_terminal_the_json_and_the_report(tmp_path):
    with np.load(Path(EXAMPLE).with_name("fashion_samples.npz")) as data:
        image, label = data["x"][1].reshape(28, 28), int(data["y"][1])
    for number in range(10):
        (tmp_path / "images" / f"kind{number}").mkdir(parents=True)
    Image.fromarray((255 * image).round().astype(np.uint8)).save(tmp_path / f"images/kind{label}/a.png")
    command = ["radius", EXAMPLE, str(tmp_path / "images"), "--effort", "fast"]
    document = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    shown = CliRunner().invoke(app, [*command, "-o", str(tmp_path / "r.cert")]).stdout
    reached = document["classes"][document["samples"][0]["reached"]]
    assert re.search(rf"kind{label} .* {reached}", shown) and reached != f"kind{label}"
    certgsvd.report(tmp_path / "r.cert", tmp_path / "r.html")
    assert f"kind{label} → {reached}" in (tmp_path / "r.html").read_text("utf-8")


def test_the_class_that_an_attack_reached_is_checked(module, net, radii):
    assert radii.reached == net(radii.counterexamples).argmax(1).tolist()
    certificate = radii.certificate()
    claim = certificate.document.claim
    first = claim.samples[0]
    for wrong in {0, 1, 2, 7} - {first.reached}:
        samples = [first.model_copy(update={"reached": wrong}), *claim.samples[1:]]
        with pytest.raises(certgsvd.InvalidCertificate, match="does not have the class"):
            certgsvd.verify(certificate.sealed(claim=claim.model_copy(update={"samples": samples})), net)


def test_calls_that_hold_all_samples_take_what_read_data_returns(net, x):
    svd, y = certgsvd.gsvd(net, effort="fast", witnesses=False), torch.tensor([0, 1, 1, 1, 1, 1])
    assert certgsvd.bias(svd, certgsvd.Samples(x, y)).count.tolist() == [1, 5]
    with pytest.raises(InputError, match="read_data"):
        certgsvd.bias(svd, "samples.npz")
