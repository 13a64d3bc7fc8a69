import io
import re
import shlex
from decimal import Decimal

import matplotlib.image
import pytest
import torch
from markdown_it import MarkdownIt

import certgsvd
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import BlockFigures, Figures
from certgsvd.reporting import markdown, sections, stored
from certgsvd.storage.certificates import read_certificate, write_certificate
from tests.cli.conftest import EXAMPLE
from tests.reporting.reports import LAYER, MODEL, classifier, edited, images, pictures, plot_texts

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def inlines(text):
    """What a reader sees in each paragraph and cell, and the kinds of markup there."""
    runs = [token.children for token in GITHUB.parse(text) if token.type == "inline"]
    return ["".join(t.content for t in run) for run in runs], {t.type for run in runs for t in run}


def figure(text, label):
    return Decimal(re.search(rf"{label}: \*\*([^*%×]+)", text)[1])


def test_the_reports_own_command_verifies_the_certificate(run, answer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "-it's $HOME; `x`.cert"
    certgsvd.lipschitz(certgsvd.load(EXAMPLE), effort="fast", method="blocks").save(name)
    assert answer("report", "-o", "r.md", f"./{name}")["report"] == str(tmp_path.resolve() / "r.md")
    text = (tmp_path / "r.md").read_text(encoding="utf-8")
    [command] = [token.content for token in GITHUB.parse(text) if token.info == "sh"]
    assert "stored claims" in text and shlex.split(command) == ["certgsvd", "verify", f"./{name}", "MODEL"]
    assert run(*shlex.split(command)[1:-1], EXAMPLE).exit_code == 0


def test_figures_are_close_and_rounded_to_the_safe_side(results, written):
    text, bound, radii = written(results.values()), results["lipschitz"], results["radius"]
    assert bound.upper <= figure(text, "Upper bound") <= bound.upper * 1.001
    assert bound.lower * 0.99 <= figure(text, "Witness") <= bound.lower
    assert bound.upper / bound.lower <= figure(text, "Gap") <= 1.02 * bound.upper / bound.lower
    assert float(results["gsvd"].sigma[0]) <= figure(text, "Largest σ")
    assert radii.mean_radius * 0.999 <= figure(text, "Mean radius") <= radii.mean_radius
    assert figure(text, "Certified at 0.05") == 100 * radii.certified_accuracy(0.05)
    rows = re.findall(r"^\| (\d) \| [a-z-]+ \| \d \| (\S+) \| (\S+) \| \d \|$", text, re.MULTILINE)
    assert [int(row[0]) for row in rows] == radii.radius.argsort().tolist()[1:]
    for index, radius, attack in rows:
        assert Decimal(radius) <= float(radii.radius[int(index)])
        assert Decimal(attack) >= float(radii.attack_radius[int(index)])


def test_the_curves_enclose_the_accuracies_over_each_step(results):
    radii = results["radius"]
    proved, attacked = sections.SECTIONS["radius"](stored.read(radii)).plot.series
    for left, right, low, high in zip(proved.x, proved.x[1:], proved.y[1:], attacked.y[1:], strict=False):
        assert low == radii.certified_accuracy(right) and high == radii.attacked_accuracy(left)


@pytest.mark.parametrize("shape, shown", [((3, 8, 9), True), ((8, 9, 3), True), ((72,), False)])
def test_images_are_shown_as_they_are(written, shape, shown):
    network = classifier(0, shape)
    x, y = images(network)
    found = pictures(written(certgsvd.radius(network, x[1:2], y[1:2], effort="fast"), ".html"), "image/png")
    assert len(found) == 3 * shown
    if shown:
        pixels = torch.tensor(matplotlib.image.imread(io.BytesIO(found[0]))[..., :3])
        assert (pixels - x[1].movedim(shape.index(3), 2)).abs().max() < 1 / 255


def test_checkpoints_of_one_name_are_compared_by_digest(certificates, rivals, written):
    everything = [*certificates.values(), *rivals, rivals[0]]
    text = written(everything)
    comparison = text.split("\n## ")[1]
    assert comparison.startswith("Comparison\n\n2 checkpoints") and "like for like" not in comparison
    for certificate in (certificates["gsvd"], rivals[0]):
        assert comparison.count(f"({certificate.document.model.digest[7:19]})") == 3
    assert text.count("certgsvd verify") == 6
    assert len(pictures(written(everything, ".html"), "image/svg+xml")) == 9


def test_a_comparison_says_where_it_is_not_like_for_like(certificates, rivals, written):
    other = edited(rivals[2], {"arithmetic": "real"}, tensors={"samples": rivals[2].tensors["samples"] / 2})
    assert "differ in their samples, arithmetic." in written([certificates["radius"], other])
    assert "nothing to compare" in written([certificates["radius"], rivals[0]])


def test_a_bound_past_float64_is_shown_plotted_and_called_useless(certificates, rivals, written):
    deep = BlockFigures(name="deep", op="Dense", inputs=[0], bounds=["3e5000"], proved="1.3e5000")
    figures = Figures(block_bound="3e5000", blocks=[deep])
    huge = edited(certificates["lipschitz"], {"upper": "1.2345611e5000", "figures": figures})
    page = written([huge, rivals[0]], ".html")
    assert "1.23457e+5000" in page and "of no use for robustness" in page
    assert "1e+4000" in plot_texts(page)


@pytest.mark.parametrize("radius, predicted", [(0.0, 0), (0.0, 1), (5e-324, 0), (1.7e308, 0)])
def test_extreme_radii_are_plotted(certificates, written, radius, predicted):
    change = {"radius": radius, "attack_radius": None, "label": 0, "predicted": predicted, "route": "crown"}
    samples = [sample.model_copy(update=change) for sample in certificates["radius"].document.claim.samples]
    points = {"counterexamples": certificates["radius"].tensors["samples"].clone()}
    page = written(edited(certificates["radius"], {"samples": samples, "eps": None}, tensors=points), ".html")
    assert "L2 radius" in plot_texts(page) and ("What would help" in page) == (radius == 0)


def test_a_constant_model_is_reported(certificates, written):
    flat = edited(certificates["lipschitz"], {"lower": 0.0, "upper": "0", "figures": None})
    page = written(
        [
            flat,
            edited(certificates["gsvd"], tensors=dict.fromkeys(("sigma", "sigma_witness"), torch.zeros(3))),
        ],
        ".html",
    )
    assert "between 0 and 0" in page and "What would help" not in page


def test_names_stay_text_in_markdown_and_plots(certificates, written):
    hostile = edited(certificates["lipschitz"], model={"name": "<i>m</i>\n# x", "assumptions": [MODEL]})
    seen, markup = inlines(written(hostile))
    assert {LAYER, "<i>m</i>\\n# x", f"Assumed: {MODEL}"} <= set(seen)
    assert markup == {"text", "code_inline", "strong_open", "strong_close"}
    assert LAYER in plot_texts(written(hostile, ".html"))


@pytest.mark.parametrize("word", ["@team", "#1", "$x$", ":tada:", "www.a.test", "a://b", "`@`", "GH-1"])
def test_what_github_would_link_is_code(word):
    [token] = GITHUB.parseInline(markdown.escaped(word))[0].children
    assert (token.type, token.content) == ("code_inline", word)


def test_extreme_figures_are_drawn(certificates, written):
    extreme = {"bounds": ["9e99999"], "proved": "1e-999999999"}
    blocks = [BlockFigures(name="", op="", inputs=[place], **extreme) for place in range(300)]
    odd = edited(certificates["lipschitz"], {"figures": Figures(block_bound="0", blocks=blocks)})
    page = written([odd, edited(certificates["radius"], {"eps": 1.7e308})], ".html")
    assert len(pictures(page, "image/svg+xml")) == 2


def test_blocks_that_read_later_ones_are_refused(certificates, written):
    figures = Figures(block_bound="1", blocks=[BlockFigures(name="", op="", inputs=[1], bounds=[])])
    with pytest.raises(certgsvd.InputError, match="contradicts itself"):
        written(edited(certificates["lipschitz"], {"figures": figures}))


def test_notes_are_shown_as_the_authors(certificates, written):
    text = written(edited(certificates["gsvd"], notes=["It is 0."]))
    assert "Note: From the author, not checked: It is 0." in inlines(text)[0]


DAMAGE = {
    "changed after": lambda c: Certificate(
        edited(c, {"slack": 0.5}).document.model_copy(update={"seal": ""}), c.tensors
    ),
    "'U' is missing or damaged": lambda c: edited(c, tensors={"U": torch.ones(2)}),
    "contradicts itself": lambda c: edited(c, tensors={"sigma": -torch.ones(3)}),
    "no output": lambda c: edited(c, model={"outputs": 0}),
}


@pytest.mark.parametrize("message", [*DAMAGE, "is damaged", "not a file"])
def test_a_damaged_certificate_is_status_2_and_the_old_report_stays(certificates, run, tmp_path, message):
    good, bad, report = tmp_path / "good.cert", tmp_path / "bad.cert", tmp_path / "report.html"
    write_certificate(good, certificates["gsvd"])
    report.write_text("old")
    if message in DAMAGE:
        write_certificate(bad, DAMAGE[message](certificates["gsvd"]))
    elif message == "is damaged":
        bad.write_bytes(good.read_bytes()[:-99])
    result = run("report", good, bad, "-o", report)
    assert (result.exit_code, result.stdout, report.read_text()) == (2, "", "old")
    assert message in result.stderr and "bad.cert" in result.stderr


def test_bad_arguments_are_refused(certificates, tmp_path):
    write_certificate(own := tmp_path / "certificate.md", certificates["gsvd"])
    for sources, path, message in [
        (own, own, "one of the inputs"),
        (own, tmp_path / "report.pdf", ".html or .md"),
        (own, tmp_path / "absent" / "report.md", "cannot write"),
        ([], tmp_path / "report.md", "not 0"),
        ([3], tmp_path / "report.md", "paths or results"),
    ]:
        with pytest.raises(certgsvd.InputError, match=message):
            certgsvd.report(sources, path)
    assert list(tmp_path.iterdir()) == [own] and read_certificate(own).is_intact


def test_the_page_does_not_depend_on_the_callers_matplotlib_settings(certificates, written):
    plain = written(certificates["gsvd"], ".html")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert written(certificates["gsvd"], ".html") == plain
        assert matplotlib.rcParams["font.size"] == 30
