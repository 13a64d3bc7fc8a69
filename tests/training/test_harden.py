import json
import shlex
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset
from typer.testing import CliRunner

import certgsvd
from certgsvd import InputError
from certgsvd.cli import app
from certgsvd.frontends.data import mapped
from certgsvd.training import hardening, objectives
from certgsvd.training.data import TrainingData
from tests.training.models import mlp

MODEL = "tests.training.models:mlp --weights plain.safetensors --input-shape 2"
QUICK = "--effort fast --batch-size 50 --learning-rate 0.03"
CENTRES = torch.tensor([[0.0, 1.0], [1.0, -1.0], [-1.0, -1.0]])


def blobs(count=300, seed=0):
    y = torch.arange(count) % 3
    return CENTRES[y] + 0.2 * torch.randn(count, 2, generator=torch.Generator().manual_seed(seed)), y


def run(line, status=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    safetensors.torch.save_file({k: 3 * v for k, v in mlp().state_dict().items()}, "plain.safetensors")
    for name, (x, y) in {"train": blobs(), "test": blobs(30, 1)}.items():
        np.savez(f"{name}.npz", x=x, y=y)


def test_the_advised_command_mends_a_failed_limit_and_the_figures_are_the_file_s(tmp_path):
    original = (tmp_path / "plain.safetensors").read_bytes()
    advice = run(f"lipschitz {MODEL} --max 2 --effort fast -o failed.cert --json", 1)["advice"]
    run("report failed.cert -o report.md")
    assert "certgsvd harden MODEL" in (tmp_path / "report.md").read_text("utf-8")
    assert advice.startswith("No effort can prove it")
    command = advice.partition("run: certgsvd ")[2].replace("TRAINING_DATA", "train.npz")
    found = run(f"{command} {QUICK} --epochs 25 --json")
    assert (found["task"], found["verdict"], found["held_out"]) == ("classify", "proved", 30)
    assert found["before"]["lower"] > 2 >= found["after"]["upper"] > 1.8 and found["after"]["accuracy"] == 1
    again = run(f"lipschitz {MODEL.replace('plain', 'hardened')} --max 2 --effort fast --json")
    assert again["upper"] == found["after"]["upper"]
    assert (tmp_path / "plain.safetensors").read_bytes() == original


def test_a_failed_share_ends_in_the_command_that_holds_its_samples_out():
    said = run(f"radius {MODEL} test.npz --limit 3 --eps 9 --min-certified 0.3 --effort fast", 1)
    assert "No effort can prove it" in said and "--held-out test.npz --eps 9 -o" in said


@pytest.mark.parametrize("scale", ["", "--scale 255"])
def test_a_folder_of_images_trains_as_their_arrays_do(tmp_path, scale):
    x, y = blobs(12)
    order = y.argsort(stable=True)
    pixels, y = (128 + 60 * x[order]).byte(), y[order]
    np.savez("bytes.npz", x=pixels, y=y)
    for number, (row, label) in enumerate(zip(pixels, y.tolist(), strict=True)):
        (folder := tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(row[None].numpy()).save(folder / f"{number:02}.png")
    for data, name in ((f"images {scale}", "a"), ("bytes.npz --scale 255", "b")):
        run(f"harden {MODEL} {data} --eps 0.01 -o {name}.safetensors --effort fast --epochs 1")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_a_limit_that_is_not_reached_is_status_1(monkeypatch):
    monkeypatch.setattr(hardening, "MOST_ROUNDS", 2)
    said = run(f"harden {MODEL} train.npz --max 0.01 -o out.pt --effort fast --epochs 1", 1)
    assert "trained for 2 epochs" in said and "--max 0.01: refuted" in said and "estimate, not proved" in said
    assert "What would help: more --epochs" in said and "--effort" not in said


def test_an_interrupted_run_keeps_its_last_whole_epoch(monkeypatch):
    states, call = [], objectives.Margins.__call__
    keep = hardening.Checkpoint.keep

    def kept(self, module, epochs):
        states.append({key: value.clone() for key, value in module.state_dict().items()})
        keep(self, module, epochs)

    def interrupted(self, outputs, targets, estimate, done):
        if done > 0.6:
            signal.raise_signal(signal.SIGTERM)
        return call(self, outputs, targets, estimate, done)

    monkeypatch.setattr(hardening.Checkpoint, "keep", kept)
    monkeypatch.setattr(objectives.Margins, "__call__", interrupted)
    said = run(f"harden {MODEL} train.npz --eps 0.3 -o out.pt {QUICK} --epochs 4 --held-out-count 2", 143)
    assert "holds the last whole epoch" in said and len(states) == 2
    torch.testing.assert_close(torch.load("out.pt"), states[-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{MODEL} train.npz --eps 1 -o plain.safetensors", "is one of the inputs"),
        (f"{MODEL} train.npz --eps 1 -o out.onnx", "must end in"),
        (f"{MODEL} train.npz -o out.pt", "give one goal"),
        (f"{MODEL} train.npz --max 0 -o out.pt", "above 0"),
        (f"{MODEL} train.npz --max 1 --box 0 0 -o out.pt", "a single point"),
        (f"{MODEL} train.npz --eps 1 --task regression -o out.pt", "no margins"),
        (f"{MODEL} train.npz --max 1 --task regression -o out.pt", "3 finite targets"),
        ("model.onnx train.npz --eps 1 -o out.pt", "cannot be trained"),
    ],
)
def test_refusals(tmp_path, line, message):
    (tmp_path / "model.onnx").touch()
    assert message in run(f"harden {line}", 2) and not (tmp_path / "out.pt").exists()


def test_a_file_that_holds_the_module_s_weights_is_an_input_too():
    module = mlp()
    torch.save(module.state_dict(), "own.pt")
    with pytest.raises(InputError, match="would be lost"):
        certgsvd.harden(module, torch.zeros(1, 2), blobs(), eps=0.1, path="own.pt")


def test_a_softmax_with_batch_norm_gains_radii_from_a_loader_and_the_original_is_untouched():
    module = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3), nn.Softmax(1))
    state, loader = (
        {k: v.clone() for k, v in module.state_dict().items()},
        DataLoader(TensorDataset(*blobs()), 50),
    )
    options = {"epochs": 20, "learning_rate": 0.05, "effort": "fast", "std": 2.0}
    result = certgsvd.harden(module, torch.zeros(1, 2), loader, eps=0.4, held_out=blobs(12, 1), **options)
    assert (
        result.before.radii.certified_accuracy(0.4) < 0.5 < 0.9 < result.after.radii.certified_accuracy(0.4)
    )
    assert set(result.before.radii.method) <= {"none", "lipschitz"}
    x = blobs(12, 1)[0]
    torch.testing.assert_close(result.module(x / 2), result.after.radii.network(x).float())
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.training and not module[1]._forward_pre_hooks and not result.module[1]._forward_pre_hooks


def test_a_regression_keeps_what_fit_its_limit_allows():
    # Under a limit of 1, the best fit to 2x on [−1, 1] is x, whose error is 1/√3.
    x = torch.linspace(-1, 1, 200)[:, None]
    options = {"limit": 1.0, "effort": "fast", "epochs": 60, "batch_size": 50, "learning_rate": 0.02}
    module = mlp(1, 1)
    module[4].weight.data *= 30
    result = certgsvd.harden(module, x, (x, 2 * x), held_out=(x[::10] + 0.05, 2 * x[::10] + 0.1), **options)
    assert result.task == "regression" and result.after.bound.upper <= 1 < result.before.bound.lower
    assert result.after.score < 1.06 / 3**0.5


def test_a_limit_that_holds_already_leaves_the_weights_alone():
    x = blobs()[0]
    same = certgsvd.harden(mlp(), x, x, limit=100, effort="fast")
    assert (same.epochs, same.labelled, same.after.score) == (0, False, pytest.approx(0, abs=1e-6))


class Flowing(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


FORMS = blobs(), TensorDataset(*blobs()), StackDataset(x=blobs()[0], y=blobs()[1]), certgsvd.Samples(*blobs())


@pytest.mark.parametrize("data", [*FORMS, "train.npz", Flowing()], ids=range(6))
def test_an_epoch_is_every_sample_but_the_held_out_ones(data):
    x, y = blobs()
    stream = TrainingData(
        data, (x[:30], y[:30]) if isinstance(data, Flowing) else None, None, (2,), 64, None, None
    )
    batches = [*stream.batches(), stream.held_out]
    seen = torch.cat([torch.cat([x, y[:, None]], 1) for x, y in batches])
    assert sorted(seen.tolist()) == sorted(torch.cat([x, y[:, None]], 1).tolist())
    assert len(stream.held_out[0]) == 30 and len(batches) - 1 == stream.count == 5


def test_copies_of_held_out_samples_are_not_trained_on():
    x, y = blobs(50)
    stream = TrainingData((x.repeat(2, 1), y.repeat(2)), None, 5, (2,), 16, None, None)
    trained = torch.cat([batch[0] for batch in stream.batches()])
    assert stream.left_out and torch.cdist(trained.double(), stream.held_out[0].double()).min() > 1e-4
    with pytest.raises(InputError, match="no samples are left"):
        list(TrainingData("test.npz", "test.npz", None, (2,), 16, None, None).batches())
    with pytest.raises(InputError, match="give held_out"):
        TrainingData(Flowing(), None, None, (2,), 16, None, None)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt", "a.safetensors", "packed.npz"])
def test_large_files_are_mapped(name, monkeypatch):
    x, y = blobs()
    np.save("a.npy", x), np.savez("a.npz", x=x, y=y), np.savez_compressed("packed.npz", x=x, y=y)
    torch.save((x, y), "a.pt"), safetensors.torch.save_file({"x": x, "y": y}, "a.safetensors")
    monkeypatch.setattr(mapped, "READ_WHOLE", 0)
    if name != "packed.npz":
        monkeypatch.delattr(mapped, "read_stored")
    found = mapped.open_samples(mapped.Path(name), limit=200)
    assert torch.equal(found[0], x[:200]) and (name == "a.npy" or torch.equal(found[1], y[:200]))


def test_a_limit_does_not_hide_labels_that_do_not_match_the_samples():
    x, y = blobs()
    np.savez("shifted.npz", x=x, y=y[1:])
    assert "300 samples but 299 labels" in run(f"harden {MODEL} shifted.npz --limit 50 --eps 1 -o out.pt", 2)


def test_complex_samples_are_refused_and_not_cut_to_their_real_parts():
    x, y = blobs()
    with pytest.raises(InputError, match="complex"):
        TrainingData((x * 1j, y), None, None, (2,), 16, None, None)


@pytest.mark.parametrize("kind", ["dict items", "dict batches", "read_data"])
def test_dicts_and_read_samples_are_data(kind):
    x, y = blobs()
    items = StackDataset(image=x, label=y)
    data = {
        "dict items": items,
        "dict batches": DataLoader(items, 50),
        "read_data": certgsvd.read_data("train.npz", (2,)),
    }[kind]
    result = certgsvd.harden(
        mlp(), x[:1], data, held_out=data, held_out_count=3, eps=0.1, epochs=1, effort="fast"
    )
    assert result.labelled and torch.equal(result.after.radii.label, y[:3])
