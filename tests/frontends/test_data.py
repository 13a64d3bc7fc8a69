import io
import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from certgsvd.core.errors import InputError
from certgsvd.frontends.data import read_data, read_sample

X = torch.arange(2 * 3 * 5 * 6).reshape(2, 3, 5, 6) / 7
Y = torch.tensor([2, 0])
SHAPE = (3, 5, 6)
LAST = X.permute(0, 2, 3, 1)
SAVERS = {
    ".npz": lambda path, content: np.savez_compressed(path, **content),
    ".npy": np.save,
    ".pt": lambda path, content: torch.save(content, path),
    ".safetensors": lambda path, content: safetensors.torch.save_file(content, path),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, suffix=".pt"):
        SAVERS[suffix](tmp_path / f"d{suffix}", content)
        return tmp_path / f"d{suffix}"

    return save


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ({"x": X, "y": Y, "index": Y}, ".npz"),
        ({"X": np.asfortranarray(X.numpy().astype(">f4")), "labels": np.eye(3)[Y]}, ".npz"),
        ({"arr_0": X.flatten(1), "arr_1": Y[:, None].float()}, ".npz"),
        ((X.clone().requires_grad_(), Y), ".pt"),
        ({"data": X, "targets": [2, 0]}, ".pt"),
        ({"images": X, "y": Y}, ".safetensors"),
    ],
)
def test_formats(saved, content, suffix):
    samples = read_data(saved(content, suffix), SHAPE)
    assert samples.x.dtype == torch.float32 and samples.x.equal(X) and not samples.x.requires_grad
    assert samples.y.dtype == torch.int64 and samples.y.equal(Y)
    first = read_data(saved(content, suffix), SHAPE, limit=1)
    assert first.x.equal(X[:1]) and first.y.equal(Y[:1])


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([[0.1, 1e-300]], dtype=torch.float64),
        torch.tensor([[0.1, 3e38]], dtype=torch.bfloat16),
        torch.tensor([[2**24 + 1, -3]], dtype=torch.int32),
        torch.tensor([[65535, 0]], dtype=torch.uint16),
        torch.tensor([[True, False]]),
    ],
)
def test_values_are_exact(saved, values):
    samples = read_data(saved(values), (2,))
    assert samples.x.tolist() == values.tolist() and samples.y is None


def test_bytes_need_a_scale(saved):
    pixels = np.arange(256, dtype=np.uint8)[None]
    path = saved(pixels, ".npy")
    with pytest.raises(InputError, match=r"--scale 255.*--scale 1"):
        read_data(path, (256,))
    assert read_data(path, (256,), scale=1).x.tolist() == pixels.tolist()
    assert read_data(path, (256,), scale=255).x.tolist() == (pixels / np.float32(255)).tolist()


CUBE = X[:, :, :3, :3]
GREY = X[:, :1, :, :5]


@pytest.mark.parametrize(
    ("stored", "layout", "expected"),
    [
        (LAST, "channels-last", X),
        (X, "channels-first", LAST),
        (X, "channels-first", X),
        (LAST, "channels-last", LAST),
        (LAST.flatten(1), None, LAST),
        (LAST.flatten(1), "channels-last", X),
        (LAST.flatten(1), "channels-last", LAST),
        (X.flatten(1), "channels-first", LAST),
        (X, None, X.flatten(1)),
        (LAST, "channels-last", X.flatten(1)),
        (LAST, "channels-first", LAST.flatten(1)),
        (CUBE.permute(0, 2, 3, 1), "channels-last", CUBE),
        (CUBE, "channels-first", CUBE),
        (GREY, None, GREY.reshape(2, 25, 1)),
        (GREY.permute(0, 2, 3, 1), "channels-last", GREY),
        (GREY.flatten(1), "channels-last", GREY),
        (GREY[:, 0], "channels-last", GREY.flatten(1)),
        (X[:, :, 0].mT, "channels-last", X[:, :, 0]),
        (X[0], None, X[:1]),
        (X[0].flatten(), None, X[:1]),
        (Y.float(), None, Y.float()[:, None]),
    ],
)
def test_layouts(saved, stored, layout, expected):
    assert read_data(saved(stored), expected.shape[1:], layout=layout).x.equal(expected)


@pytest.mark.parametrize("stored", [X[0], X[:1], X[0].flatten(), X[:1].flatten(1)])
def test_one_sample(saved, stored):
    sample = read_sample(saved(stored), SHAPE)
    assert sample.dtype == torch.float64 and sample.equal(X[0].double())


def test_several_samples_are_not_one(saved):
    with pytest.raises(InputError, match="holds 2 samples"):
        read_sample(saved(X), SHAPE)


@pytest.mark.parametrize(
    ("content", "shape", "options", "message"),
    [
        (LAST, SHAPE, {}, "--layout channels-last"),
        (LAST, SHAPE, {"layout": "channels-first"}, "--layout channels-last"),
        (X, (5, 6, 3), {}, "--layout channels-first"),
        (LAST, (90,), {}, "order is not clear"),
        (X.flatten(1), (90,), {"layout": "channels-last"}, "both flat"),
        (X.mT, SHAPE, {}, r"\(3, 6, 5\), but the model takes \(3, 5, 6\)"),
        (X, (180,), {}, "but the model takes"),
        (X[:0], SHAPE, {}, "no samples"),
        (X.index_fill(0, Y[1:] + 1, torch.nan), SHAPE, {}, "sample 1 holds a NaN"),
        ((X, Y[:1]), SHAPE, {"limit": 1}, "2 samples but 1 labels"),
        ((X, Y, Y), SHAPE, {}, "3 parts"),
        ({"images": X, "data": X}, SHAPE, {}, "which are the samples"),
        ({"x": X, "truth": Y}, SHAPE, {}, "which the labels"),
        ({"x": "text"}, SHAPE, {}, "holds a str"),
        (X.cfloat(), SHAPE, {}, "complex"),
        (torch.tensor([2**53 + 1]), (1,), {}, "would round"),
        (torch.zeros(1).expand(2**40, 1), (1,), {}, "limit is 4 GiB"),
        (X, SHAPE, {"scale": 0}, "--scale"),
        (X, SHAPE, {"scale": 2e-38}, "overflows"),
        (X, SHAPE, {"layout": "nhwc"}, "--layout must"),
        (X, SHAPE, {"limit": 0}, "--limit"),
        (X, SHAPE, {"label_column": 0}, "--label-column is for"),
    ],
)
def test_refusals(saved, content, shape, options, message):
    with pytest.raises(InputError, match=message):
        read_data(saved(content), shape, **options)


@pytest.mark.parametrize("suffix", SAVERS)
def test_pickles_are_not_run(saved, tmp_path, suffix):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([MakesFolder()])
    if suffix == ".safetensors":
        path = saved(objects).rename(tmp_path / "d.safetensors")
    else:
        path = saved({"x": objects} if suffix == ".npz" else objects, suffix)
    with pytest.raises(InputError, match=r"could run code|not a \.safetensors file"):
        read_data(path, (1,))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", SAVERS)
def test_truncated_empty_and_missing_files(saved, suffix):
    path = saved(X if suffix == ".npy" else {"x": X}, suffix)
    for length, message in ((path.stat().st_size // 2, "truncated"), (3, "truncated"), (0, "is empty")):
        os.truncate(path, length)
        with pytest.raises(InputError, match=f"{path.name}.*{message}"):
            read_data(path, SHAPE)
    path.unlink()
    with pytest.raises(InputError, match="not a file"):
        read_data(path, SHAPE)


def test_claimed_sizes_are_refused_before_reading(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)})
    (tmp_path / "header.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "header.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("bomb.npz", "bomb.pt"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", b"0")
            archive.getinfo("x.npy").file_size = 2**40
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="limit is 4 GiB"):
            read_data(path, (1,))


def test_mnist_for_a_flat_model(corpus):
    samples, stored = read_data(corpus / "mnist.npz", (784, 1)), np.load(corpus / "mnist.npz")
    assert np.array_equal(samples.x, stored["x"].reshape(100, 784, 1))
    assert np.array_equal(samples.y, stored["y"])
