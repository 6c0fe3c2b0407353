"""The page in headless Chromium, inside a frame of a given width that measures it."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from pages import HOSTILE, make_full_run

from halfstep.data.features.waveform import wav_bytes
from halfstep.report import pictures
from halfstep.report.html import page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files "
    "--enable-logging=stderr --dump-dom"
)
FRAME = """<iframe src="page.html" width="WIDTH" height="800" frameborder="0"></iframe><script>
onload = () => {
  const frame = frames[0], page = frame.document, all = what => [...page.querySelectorAll(what)];
  const plot = all(".plot")[0], box = plot.getBoundingClientRect();
  plot.dispatchEvent(new frame.PointerEvent("pointermove", {clientX: box.left + box.width / 2}));
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    background: frame.getComputedStyle(page.body).backgroundColor.match(/\\d+/g).map(Number),
    plot: [box.width, box.height],
    line: all("path.line")[0].getBoundingClientRect().width,
    readout: all(".tip")[0].textContent,
    pictures: all("img").map(picture => picture.naturalWidth),
    sounds: all("audio").map(sound => sound.duration),
    scripts: all("script").length,
    fetched: frame.performance.getEntriesByType("resource").map(entry => entry.name),
  });
};</script>"""


def measure(folder, width, dark):
    (folder / "frame.html").write_text(FRAME.replace("WIDTH", str(width)))
    flags = [*FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    flags.append(f"--blink-settings=preferredColorScheme={int(not dark)}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, (folder / "frame.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert not [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.S)[1]))


@pytest.mark.parametrize(
    ("count", "width", "dark"), [(1, 1280, False), (1, 360, True), (2, 360, False)]
)
def test_it_fits_draws_plays_and_fetches_nothing(tmp_path, count, width, dark):
    runs = [make_full_run(tmp_path / name, HOSTILE + "x" * 200) for name in "ab"[:count]]
    samples = runs[0] / "samples/step-00000100"
    (samples / "attention.png").write_bytes(pictures.heat_maps({"Attention": np.eye(20)}))
    (samples / "speech.wav").write_bytes(wav_bytes(np.zeros(4000, np.float32), 8000))
    page.write(runs, tmp_path / "page.html")
    found = measure(tmp_path, width, dark)
    assert found["overflow"] == 0 and found["fetched"] == [] and found["scripts"] == 1
    assert max(found["background"]) < 40 if dark else min(found["background"]) > 230
    assert found["line"] > 0.95 * found["plot"][0] > 0.6 * width and found["plot"][1] > 150
    assert re.match(r"0\.2 \w+ step 50", found["readout"])
    assert (found["pictures"], found["sounds"]) == (([560], [0.5]) if count == 1 else ([], []))
