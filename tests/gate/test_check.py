import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx.parser
import pytest
from markdown_it import MarkdownIt
from onnx import numpy_helper

import certgsvd
from certgsvd.core.certificate.file import Certificate
from certgsvd.gate import run as gate_run
from certgsvd.storage.certificates import read_certificate, write_certificate
from tests.gate.linear import HEAD, LABELS, SAMPLES, requiring, write_model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PASSING = requiring("max_lipschitz = 3")


@pytest.mark.parametrize(
    ("requirement", "verdict"),
    [
        ("max_lipschitz = 2.001", "proved"),
        ("max_lipschitz = 1.999", "refuted"),
        ("max_lipschitz = 2", "not proved"),
        ('min_certified = 0.5, eps = 0.99, norm = "inf"', "proved"),
        ("min_certified = 0.51, eps = 0.99, norm = inf", "refuted"),
        ('min_certified = 0.5, eps = 1.01, norm = "inf"', "refuted"),
        ("min_certified = 0.5, eps = 1.41, norm = 2", "proved"),
        ("min_radius = 0.01", "refuted"),
        ('min_radius = 0.49, norm = "inf", ignore_labels = true', "proved"),
        ('min_radius = 0.51, norm = "inf", ignore_labels = true', "refuted"),
        ('min_mean_radius = 0.74, norm = "inf"', "proved"),
        ('min_mean_radius = 0.76, norm = "inf"', "refuted"),
        ('min_mean_radius = 0.75, norm = "inf"', "not proved"),
    ],
)
def test_verdicts_match_the_exact_answer(gate, requirement, verdict):
    status, (result,) = gate(requiring(requirement))
    assert (status, result["verdict"]) == (int(verdict != "proved"), verdict)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no requirement"),
        ("[models]", "no requirement"),
        (HEAD, "no requirement"),
        (requiring(), "no requirement"),
        (requiring(""), "exactly one of"),
        (requiring("max_lipschitz = 3, min_radius = 1"), "exactly one of"),
        (requiring("max_lipshitz = 3"), "did you mean 'max_lipschitz'"),
        (PASSING + "efort = 1", "did you mean 'effort'"),
        (PASSING.replace("models", "model"), "did you mean 'models'"),
        (PASSING + "[tool.certgsvd.models.other]", "both"),
        (HEAD + "max_lipschitz = 3", "belongs in a requirement"),
        (PASSING + "ignore_labels = true", "belongs in a requirement"),
        (PASSING + 'task = "regress"', "multilabel"),
        (PASSING + "threshold = nan", "finite"),
        (PASSING + "box = [1, 1]", "single point"),
        (requiring('min_radius = 1, arithmetic = "half"'), "bfloat16"),
        (requiring("max_lipschitz = 3, eps = 1"), "does not go with"),
        (requiring("max_lipschitz = nan"), "finite"),
        (requiring("max_lipschitz = inf"), "finite"),
        (requiring("max_lipschitz = true"), "number"),
        (requiring("min_certified = 0, eps = 1"), "greater than 0"),
        (requiring("min_certified = 70, eps = 1"), "less than or equal to 1"),
        (requiring("min_certified = 0.5, eps = 0"), "greater than 0"),
        (requiring("min_certified = 0.5"), "'eps' is missing"),
        (requiring("min_radius = 0"), "greater than 0"),
        (requiring("min_mean_radius = -1"), "greater than 0"),
        (requiring('lipschitz_baseline = "a", tolerance = 5'), "less than 1"),
        (requiring("min_radius = 1").replace('data = "data.npz"', ""), "needs samples"),
        (requiring("min_radius = 1").replace("data.npz", "empty.npz"), "no samples"),
        (requiring("min_radius = 1") + "box = [0, 1]", "widen 'box'"),
        (PASSING + "box = [1, 0]", "empty"),
        (PASSING + "limit = 0", "limit"),
        ("[models.net", "not valid TOML"),
        (PASSING + f"seed = {'9' * 5000}", "not valid TOML"),
        (PASSING.replace("net.onnx", r"C:\models\net.onnx"), "forward slashes"),
        (PASSING.replace("net.onnx", r"build\net.onnx"), "forward slashes"),
        (PASSING.replace(" = ", " =\N{NO-BREAK SPACE}"), "no-break"),
        (PASSING.replace('"fast"', "“fast”"), "curly quotes"),
        (PASSING.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_is_an_error_that_names_its_cause(gate, folder, text, cause):
    np.savez(folder / "empty.npz", x=SAMPLES[:0])
    status, (result,) = gate(text)
    assert (status, result["verdict"]) == (2, "error")
    assert cause in result["message"]


def test_an_error_hides_no_other_result(gate):
    missing = PASSING.replace("net", "absent")
    misspelt = PASSING.replace("s.net", "s.typo") + "sede = 1\n"
    status, results = gate(missing + misspelt + requiring("min_radios = 1", "max_lipschitz = 3"))
    assert (status, [result["verdict"] for result in results]) == (2, ["error"] * 3 + ["proved"])


def test_a_fault_of_ours_is_status_3(gate, monkeypatch):
    monkeypatch.setattr(gate_run, "decide", lambda *_: 1 / 0)
    assert gate(PASSING)[0] == 3


def test_ports_are_chosen_as_on_the_command_line(gate, folder, run):
    """With the gain fixed at 3, the outputs are 3x and 9x."""
    header = '<ir_version: 10, opset_import: ["" : 17]> net (float[N,2] x, float[N,2] gain)'
    body = "=> (float[N,2] once, float[N,2] twice) { once = Mul(x, gain) twice = Mul(once, gain) }"
    onnx.save(onnx.parser.parse_model(header + body), folder / "net.onnx")
    np.save(folder / "gain.npy", np.float32([3, 3]))
    fixed, limit = 'input = "x"\nfix = { gain = "gain.npy" }\n', requiring("max_lipschitz = 3.1")
    assert "with 'output_name'" in gate(limit + fixed)[1][0]["message"]
    assert "'fix'" in gate(limit + 'input = "x"\noutput_name = 0')[1][0]["message"]
    for name, verdict in (('"twice"', "refuted"), (1, "refuted"), (0, "proved"), ('"once"', "proved")):
        _, (result,) = gate(f"{limit}{fixed}output_name = {name}", "--certificates", folder / "evidence")
        assert result["verdict"] == verdict
    ports = "--input", "x", "--fix", f"gain={folder / 'gain.npy'}", "--output-name", "once"
    assert run("verify", result["certificate"], folder / "net.onnx", *ports).exit_code == 0


def test_a_windows_file_reads_the_same(gate):
    status, (result,) = gate(PASSING.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (status, result["model"]) == (0, "net")


def test_the_configuration_is_found_in_the_current_folder(folder, run, monkeypatch):
    monkeypatch.chdir(folder)
    assert run("check").exit_code == 2
    (folder / "pyproject.toml").write_text("[project]\n")
    assert run("check").exit_code == 2
    (folder / "certgsvd.toml").write_text(PASSING)
    assert run("check").exit_code == 0
    (folder / "pyproject.toml").write_text(PASSING.replace("[models", "[tool.certgsvd.models"))
    assert "both" in run("check").stdout
    (folder / "certgsvd.toml").unlink()
    assert run("check").exit_code == 0


def test_work_stops_once_a_requirement_is_decided(gate, folder):
    np.savez(folder / "data.npz", x=np.tile(SAMPLES, (100, 1)), y=np.tile(LABELS, 100))
    wanted = "max_lipschitz = 3", "min_certified = 0.1, eps = 0.1", "min_radius = 0.1", "max_lipschitz = 2"
    text = requiring(*wanted, head=HEAD.replace("fast", "balanced"))
    _, results = gate(text, "--certificates", folder / "evidence")
    assert [result["effort"] for result in results] == ["fast", "fast", "fast", "balanced"]
    network = certgsvd.load(folder / "net.onnx")
    documents = [certgsvd.verify(result["certificate"], network).document for result in results]
    assert not documents[0].sections
    assert all(40 <= len(document.claim.samples) < 400 for document in documents[1:3])


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    place = tmp_path_factory.mktemp("earlier")
    write_model(place / "net.onnx")
    network = certgsvd.load(place / "net.onnx")
    certgsvd.lipschitz(network, effort="fast").save(place / "bound.cert")
    certgsvd.radius(network, SAMPLES, LABELS, effort="fast").save(place / "radii.cert")
    return place


@pytest.fixture
def baselines(folder, earlier):
    shutil.copytree(earlier, folder, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("change", "requirement", "verdict"),
    [
        ({}, 'lipschitz_baseline = "bound.cert"', "proved"),
        ({"gain": 2.2}, 'lipschitz_baseline = "bound.cert", tolerance = 0.11', "proved"),
        ({"gain": 2.2}, 'lipschitz_baseline = "bound.cert", tolerance = 0.09', "refuted"),
        ({}, 'radius_baseline = "radii.cert"', "proved"),
        # The margins 1, 2 and 3 become 0.4, 2.6 and 2.4: a tenth less in all.
        ({"shift": 0.6}, 'radius_baseline = "radii.cert", tolerance = 0.11', "proved"),
        ({"shift": 0.6}, 'radius_baseline = "radii.cert", tolerance = 0.09', "refuted"),
        ({"shift": 0.6}, 'radius_baseline = "radii.cert", eps = 0.5, tolerance = 0.34', "proved"),
        ({"shift": 0.6}, 'radius_baseline = "radii.cert", eps = 0.5, tolerance = 0.33', "refuted"),
    ],
)
def test_regression_against_a_baseline(gate, folder, baselines, change, requirement, verdict):
    write_model(folder / "net.onnx", **change)
    assert gate(requiring(requirement))[1][0]["verdict"] == verdict


def test_a_baseline_for_another_question_is_an_error(gate, folder, baselines):
    stored = read_certificate(folder / "bound.cert")
    claim = stored.document.claim.model_copy(update={"upper": "1000"})
    write_certificate(
        folder / "edited", Certificate(stored.document.model_copy(update={"claim": claim}), stored.tensors)
    )
    np.savez(folder / "moved.npz", x=SAMPLES + 1, y=LABELS)
    np.savez(folder / "relabelled.npz", x=SAMPLES, y=1 - LABELS)
    radii = 'radius_baseline = "radii.cert"'
    cases = {
        requiring('lipschitz_baseline = "radii.cert"'): "is a radius certificate",
        requiring('radius_baseline = "bound.cert"'): "is a lipschitz certificate",
        requiring('lipschitz_baseline = "edited"'): "changed after",
        requiring('lipschitz_baseline = "data.npz"'): "cannot be used",
        requiring('lipschitz_baseline = "absent"'): "not a file",
        requiring('lipschitz_baseline = "bound.cert"') + "box = [0, 9]": "another domain",
        requiring(radii) + "box = [0, 9]": "another domain",
        requiring(f'{radii}, norm = "inf"'): "another norm",
        requiring(f'{radii}, arithmetic = "real"'): "another arithmetic",
        requiring(f"{radii}, ignore_labels = true"): "made with labels",
        requiring(radii).replace("data.npz", "relabelled.npz"): "labels differ",
        requiring(
            f'{radii}, task = "multilabel", threshold = 0, ignore_labels = true'
        ): "another decision rule",
        requiring(radii) + "mean = 0.5": "another normalisation",
        requiring('lipschitz_baseline = "bound.cert"') + "std = [2, 2]": "another normalisation",
        requiring(f"{radii}, eps = 9"): "every model would pass",
        requiring(radii) + "limit = 3": "another data set",
        requiring(radii).replace("data.npz", "moved.npz"): "samples differ",
    }
    for text, cause in cases.items():
        status, (result,) = gate(text)
        assert status == 2 and cause in result["message"]


def test_junit_and_the_step_summary_keep_names_as_text(gate, folder, monkeypatch):
    page = folder / "summary.md"
    page.write_text("An earlier step.")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(page))
    head = HEAD.replace("s.net", r's."../<b>a|b & \"c\"\u0001\n# d"')
    text = requiring("max_lipschitz = 3", "max_lipschitz = 1", "max_lipschitz = nan", head=head)
    _, results = gate(text, "--junit", folder / "out.xml", "--certificates", folder / "evidence")
    assert Path(results[0]["certificate"]).parent == folder / "evidence"

    (suite,) = ElementTree.parse(folder / "out.xml").getroot()
    assert suite.get("name") == r'../<b>a|b & "c"\x01\n# d'
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "error"]

    html = MarkdownIt("commonmark").enable("table").render(page.read_text(encoding="utf-8"))
    assert html.startswith("<p>An earlier step.</p>")
    assert html.count("<td ") == 12 and html.count("&lt;b&gt;a|b") == 3 and "<b>" not in html


def test_the_example_passes_and_fails_with_one_layer_scaled_up(tmp_path, run, monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    assert run("check", EXAMPLES / "gate").exit_code == 0

    copy = Path(shutil.copytree(EXAMPLES, tmp_path / "examples"))
    model = onnx.load(copy / "fashion_mlp.onnx")
    (layer,) = (tensor for tensor in model.graph.initializer if list(tensor.dims) == [64, 64])
    layer.CopyFrom(numpy_helper.from_array(4 * numpy_helper.to_array(layer), layer.name))
    onnx.save(model, copy / "fashion_mlp.onnx")
    outcome = run("check", copy / "gate")
    assert outcome.exit_code == 1
    assert "refuted     fashion: max_lipschitz = 40" in outcome.stdout
