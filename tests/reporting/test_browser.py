"""The page in a real browser, from a local file."""

import html
import json
import os
import re
import shutil
import subprocess

from tests.conftest import require
from tests.reporting.reports import LAYER, MODEL, edited

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]

# The report runs no script, so an outer page holds it in frames, a phone's and a desktop's, and looks in.
PROBE = """<pre id="seen"></pre><script>
onload = () => seen.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  return {
    ran: "ran" in window,
    pictures: all("img").map(image => image.naturalWidth > 0 && image.width > 40),
    texts: all("h2, h3, td, .warning").map(element => element.innerText),
    foreign: all("script, link, td *, h2 *, [src]:not([src^='data:']), [href]:not([href^='#'])").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    styled: frame.contentWindow.getComputedStyle(all(".columns")[0]).display,
  };
}));
</script>"""


def test_the_page_renders_its_pictures_load_and_names_stay_text(certificates, rivals, written, tmp_path):
    require(chromium := shutil.which("chromium"), "chromium is not on PATH")
    assuming = edited(certificates["gsvd"], model={"assumptions": [MODEL]})
    page = html.escape(
        written([certificates["lipschitz"], assuming, certificates["radius"], *rivals], ".html")
    )
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in (360, 1200))
    (probe := tmp_path / "probe.html").write_text(f'<meta charset="utf-8">{frames}{PROBE}', encoding="utf-8")
    command = [chromium, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    phone, desktop = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom)[1]))
    for seen in (phone, desktop):
        assert len(seen["pictures"]) >= 9 + 3 * 6 and all(seen["pictures"])
        assert {LAYER, f"Assumed: {MODEL}", "Comparison", "Generalized SVD"} <= set(seen["texts"])
        assert (seen["ran"], seen["foreign"], seen["overflow"], seen["styled"]) == (False, 0, 0, "flex")
