"""The page in headless Chromium, inside a frame of a given width that measures it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from pages import MARKUP, make_full_run

from halfstep.data.audio.writing import wav_bytes
from halfstep.report import pictures
from halfstep.report.html import page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files "
    "--enable-logging=stderr --dump-dom"
)
# Points at the middle of the first chart, and replaces its own body by what it finds, as JSON.
FRAME = """<iframe src="page.html" width="WIDTH" height="800" frameborder="0"></iframe><script>
onload = () => {
  const frame = frames[0];
  const page = frame.document;
  const all = selector => [...page.querySelectorAll(selector)];
  const plot = all(".plot")[0];
  const box = plot.getBoundingClientRect();
  plot.dispatchEvent(new frame.PointerEvent("pointermove", {clientX: box.left + box.width / 2}));
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: frame.getComputedStyle(page.body).backgroundColor.match(/\\d+/g).map(Number),
    plot_width: box.width,
    plot_height: box.height,
    line_width: all("path.line")[0].getBoundingClientRect().width,
    readout: all(".tip")[0].textContent,
    picture_widths: all("img").map(picture => picture.naturalWidth),
    sound_seconds: all("audio").map(sound => sound.duration),
    scripts: all("script").length,
    fetched: frame.performance.getEntriesByType("resource").map(entry => entry.name),
  });
};</script>"""


def measure(folder, width, dark):
    """Open the folder's ``page.html``, check that the console stays empty, and measure it."""
    (folder / "frame.html").write_text(FRAME.replace("WIDTH", str(width)))
    flags = FLAGS.split()
    flags.append(f"--user-data-dir={folder / 'profile'}")
    flags.append(f"--blink-settings=preferredColorScheme={0 if dark else 1}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, (folder / "frame.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert not [line for line in result.stderr.splitlines() if ":CONSOLE" in line]
    body = re.search(r"<body>(.*)</body>", result.stdout, re.S)[1]
    return json.loads(html.unescape(body))


@pytest.mark.parametrize(
    ("run_names", "width", "dark"), [("a", 1280, False), ("a", 360, True), ("ab", 360, False)]
)
def test_it_fits_draws_plays_and_fetches_nothing(tmp_path, run_names, width, dark):
    runs = [make_full_run(tmp_path / name, MARKUP + "x" * 200) for name in run_names]
    samples = runs[0] / "samples/step-00000100"
    (samples / "attention.png").write_bytes(pictures.heat_maps({"Attention": np.eye(20)}))
    (samples / "speech.wav").write_bytes(wav_bytes(np.zeros(4000, np.float32), 8000))
    page.write(runs, tmp_path / "page.html")

    measured = measure(tmp_path, width, dark)
    assert measured["overflow"] == 0
    assert measured["fetched"] == []
    assert measured["scripts"] == 1
    if dark:
        assert max(measured["background"]) < 40
    else:
        assert min(measured["background"]) > 230
    assert measured["line_width"] > 0.95 * measured["plot_width"] > 0.6 * width
    assert measured["plot_height"] > 150
    assert re.match(r"0\.2 \w+ step 50", measured["readout"])
    has_samples = len(runs) == 1
    assert measured["picture_widths"] == ([560] if has_samples else [])
    assert measured["sound_seconds"] == ([0.5] if has_samples else [])
