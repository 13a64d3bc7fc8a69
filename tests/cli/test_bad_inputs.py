"""Every kind of file that a command reads, spoilt in every usual way."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.torch
import torch

import certgsvd
from certgsvd.core.certificate.digest import digest
from certgsvd.frontends.checkpoints import read_state_dict
from certgsvd.frontends.data import read_data
from certgsvd.storage.certificates import read_certificate
from tests.cli.workspace import FACTORY, X, Y

ON_DATA = ("radius", "estimate", "attack", "bias", "pullback")
# Each file, and the commands that read it.
READERS = {
    "net.onnx": [
        *("lipschitz net.onnx", "gsvd net.onnx", "verify bound.cert net.onnx", "check"),
        *(f"{command} net.onnx data.npz" for command in ON_DATA),
    ],
    "split.data": ["lipschitz split.onnx", "attack split.onnx data.npz"],
    "net.pt2": ["lipschitz net.pt2 --trust-pickle", "attack net.pt2 data.npz --trust-pickle"],
    "weights.pt": [f"lipschitz {FACTORY} --weights weights.pt"],
    "old.pth": [f"gsvd {FACTORY} --weights old.pth"],
    "weights.safetensors": [f"attack {FACTORY} data.npz --weights weights.safetensors"],
    "data.npz": ["check", *(f"{command} net.onnx data.npz" for command in ON_DATA)],
    "data.npy": ["radius net.onnx data.npy"],
    "data.pt": ["radius net.onnx data.pt"],
    "data.safetensors": ["radius net.onnx data.safetensors"],
    "data.csv": ["radius net.onnx data.csv"],
    "one.npy": [
        "gsvd net.onnx --anchor one.npy",
        "lipschitz net.onnx --center one.npy --within 1",
        "lipschitz two.onnx --input x --fix b=one.npy",
    ],
    "box.vnnlib": ["lipschitz net.onnx --vnnlib box.vnnlib"],
    "certgsvd.toml": ["check certgsvd.toml"],
    "bound.cert": ["verify bound.cert net.onnx", "report bound.cert -o report.md", "check"],
    "svdnet.safetensors": ["bias svdnet.safetensors data.npz", "pullback svdnet.safetensors data.npz"],
}
# External data is raw numbers, so any bytes will do for it.
WHOLE_FILES = [name for name in READERS if name != "split.data"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def cut(share):
    def spoil(path, whole):
        kept = whole[: int(share * len(whole))]
        # Text that is cut at the end of a number or a line is merely shorter.
        path.write_bytes(kept[: kept.rindex(b"\n") + 2] if whole.isascii() else kept)

    return spoil


# What takes the file's place, and what the message must then say.
NOT_FILES = {
    "missing": (lambda path, whole: None, ("not a file", "No such file")),
    "folder": (lambda path, whole: path.mkdir(), ("not a file", "folder")),
    "pipe": (lambda path, whole: os.mkfifo(path), ("not a file", "cannot be read")),
    "link to itself": (lambda path, whole: path.symlink_to(path), ("not a file", "loop")),
}
DAMAGED = {
    "empty": (lambda path, whole: path.touch(), ("is empty", "no requirement", "whole")),
    "pointer": (lambda path, whole: path.write_text(POINTER), ("git lfs pull",)),
    **{f"cut to {share}": (cut(share), ("",)) for share in (0.25, 0.5, 0.99)},
}


@pytest.mark.parametrize("name", READERS)
def test_a_spoilt_file_is_refused_by_name(here, refused, name):
    path, whole = here / name, (here / name).read_bytes()
    for way, (spoil, causes) in (NOT_FILES | DAMAGED).items():
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        spoil(path, whole)
        for command in READERS[name]:
            invalid = command.startswith("verify") and name == "bound.cert" and way in DAMAGED
            said = refused(command, 1 if invalid else 2)
            assert Path(name).stem in said or "no requirement" in said, (way, said)
            assert any(cause in said for cause in causes) or "name the file to check" in said, (way, said)


@pytest.mark.parametrize("name", WHOLE_FILES)
def test_a_file_of_another_kind_is_refused(here, filled, refused, name):
    for other in {"net.onnx", "data.npz", "box.vnnlib", "bound.cert", "model.py"} - {name}:
        shutil.copy(filled / other, here / name)
        assert Path(name).stem in refused(READERS[name][-1])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("lipschitz weights.pt", "names weights"),
        ("lipschitz data.npz", "not a model"),
        ("lipschitz svdnet.safetensors", "names weights"),
        (f"lipschitz {FACTORY} --weights net.onnx", "weights must be"),
        (f"lipschitz {FACTORY} --weights data.pt", "does not fit"),
        ("radius net.onnx net.onnx", "must end in"),
        ("radius net.onnx weights.pt", "which are the samples"),
        ("bias weights.safetensors data.npz", "SVDNet.save did not write it"),
    ],
)
def test_a_file_in_the_wrong_place(refused, command, cause):
    assert cause in refused(command)


def _sealed(path):
    certificate = read_certificate(path)
    return certificate.is_intact, certificate.document.seal


CHECKSUMMED = {
    "data.npz": lambda path: digest(vars(read_data(path, (2,)))),
    "weights.pt": lambda path: digest(read_state_dict(path)),
    "bound.cert": _sealed,
}
UNCHECKED = {
    "net.onnx": certgsvd.load,
    "split.onnx": certgsvd.load_bare,
    "old.pth": read_state_dict,
    "data.npy": lambda path: read_data(path, (2,)),
    "data.safetensors": lambda path: read_data(path, (2,)),
    "data.csv": lambda path: read_data(path, (2,)),
    "box.vnnlib": lambda path: certgsvd.read_vnnlib(path, (2,)),
    "svdnet.safetensors": certgsvd.SVDNet.load,
}


@pytest.mark.parametrize(("name", "read"), (CHECKSUMMED | UNCHECKED).items(), ids=CHECKSUMMED | UNCHECKED)
def test_one_wrong_byte_is_refused_or_harmless(here, name, read):
    """Where the format has no checksum, it may also make another valid file."""
    path, refusals = here / name, 0
    whole, clean = path.read_bytes(), read(path)
    places = range(0, len(whole), 1 + len(whole) // 200)
    for place in places:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x90]) + whole[place + 1 :])
        try:
            found = read(path)
        except certgsvd.CertgsvdError:
            refusals += 1
        else:
            assert name in UNCHECKED or found == clean, place
    assert refusals > len(places) / 4


@pytest.mark.parametrize(
    ("name", "member", "field"), [("data.npz", "x.npy", 33), ("data.pt", "data/data/0", 38)]
)
def test_a_wrong_byte_in_a_zips_directory(here, refused, name, member, field):
    """The fields are the length of the entry's comment, and its attributes."""
    content = bytearray((here / name).read_bytes())
    content[content.rindex(b"PK\x01\x02", 0, content.rindex(member.encode())) + field] ^= 0x10
    (here / name).write_bytes(content)
    assert "directory is damaged" in refused(f"radius net.onnx {name}")


def test_a_program_with_a_wrong_weight_is_refused(here, refused):
    with zipfile.ZipFile("net.pt2") as archive:
        weight = archive.read(next(name for name in archive.namelist() if name.endswith("weight_0")))
    Path("net.pt2").write_bytes(Path("net.pt2").read_bytes().replace(weight, weight[::-1]))
    assert "CRC" in refused("lipschitz net.pt2 --trust-pickle")


def test_a_checkpoint_saved_without_checksums_loads(here):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, "weights.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_state_dict(here / "weights.pt")["w"].tolist() == [1, 1, 1]


def test_labels_saved_behind_the_samples_are_not_dropped(refused):
    with open("data.npy", "wb") as file:
        np.save(file, X)
        np.save(file, Y)
    assert "header describes 96 bytes" in refused("radius net.onnx data.npy")


class LeavesAMark:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def _zipped_array(path):
    with path.open("wb") as file:
        np.savez(file, x=np.array([LeavesAMark()]))


def _array(path):
    with path.open("wb") as file:
        np.save(file, np.array([LeavesAMark()]))


PICKLERS = (
    lambda path: path.write_bytes(pickle.dumps(LeavesAMark(), 2)),
    lambda path: torch.save(LeavesAMark(), path),
    lambda path: torch.save(LeavesAMark(), path, _use_new_zipfile_serialization=False),
    _zipped_array,
    _array,
)


@pytest.mark.parametrize("name", WHOLE_FILES)
def test_no_pickle_runs_unless_it_is_trusted(here, refused, name):
    for save in PICKLERS:
        save(here / name)
        refused(READERS[name][-1].replace("--trust-pickle", ""))
        assert not (here / "ran").exists()


@pytest.mark.parametrize("name", [name for name in WHOLE_FILES if name != "bound.cert"])
def test_a_huge_file_is_refused_unread(here, run, name):
    """The file is sparse, so it takes no room unless it is read."""
    os.truncate(name, 2**36)
    result = run(*READERS[name][-1].split())
    os.remove(name)
    assert result.exit_code == 2 and "it holds 64 GiB, and the limit is" in result.output


@pytest.mark.parametrize("name", ["net.pt2", "weights.pt", "data.pt", "data.npz", "bound.cert"])
@pytest.mark.parametrize(("size", "cause"), [(2**40, "limit"), (2**31, "")])
def test_a_zip_that_declares_more_than_it_holds(filled, refused, name, size, cause):
    with zipfile.ZipFile(filled / name) as real, zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as forged:
        for member in real.namelist():
            forged.writestr(member, real.read(member))
        forged.infolist()[0].file_size = size
    assert cause in refused(READERS[name][-1])


def test_an_svdnet_that_describes_more_than_it_holds(refused):
    layout = {"version": 1, "input_shape": [2], "outputs": 2, "exact": False}
    widths = {"encoder": [1000], "decoder": [1000]}
    metadata = {"certgsvd.svdnet": json.dumps(layout | widths)}
    safetensors.torch.save_file({"w": torch.zeros(5000)}, "svdnet.safetensors", metadata)
    assert "more weights than it holds" in refused("bias svdnet.safetensors data.npz")


def test_weights_that_all_name_the_same_bytes_count_each(here, run):
    model = onnx.load("split.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        del tensor.external_data[1:]
    Path("split.onnx").write_bytes(model.SerializeToString())
    os.truncate("split.data", 3 * 2**29)
    assert "it holds 3 GiB, and the limit is 2 GiB" in run("lipschitz", "split.onnx").stderr
    os.remove("split.data")


BRANCHING = """
<ir_version: 10, opset_import: ["" : 17]> net (float[1,2] x) => (float[1,2] y) <bool yes = {1}> {
    y = If(yes) <then_branch = a () => (float[1,2] p) { p = Add(x, b) },
                 else_branch = b () => (float[1,2] q) { q = Identity(x) }>
}"""


@pytest.mark.parametrize("location", ["../one.bin", "link.bin", "linked/one.bin", "{here}/one.bin"])
def test_external_data_in_a_branch_stays_in_the_folder(here, refused, location):
    (here / "one.bin").write_bytes(X[0].tobytes())
    (here / "inner").mkdir()
    (here / "inner/link.bin").symlink_to(here / "one.bin")
    (here / "inner/linked").symlink_to(here)
    model = onnx.parser.parse_model(BRANCHING)
    tensor = model.graph.node[0].attribute[0].g.initializer.add(name="b", dims=[2], data_type=1)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    entry = tensor.external_data.add(key="location", value=location.format(here=here))
    (here / "inner/net.onnx").write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refused("attack inner/net.onnx data.npz")

    entry.value = "one.bin"
    (here / "branching.onnx").write_bytes(model.SerializeToString())
    assert certgsvd.load_bare("branching.onnx")(torch.zeros(1, 2)).tolist() == X[:1].tolist()
