"""Made-up run folders, and a report's HTML taken apart."""

import json
from html.parser import HTMLParser

from halfstep.report.html import page

HOSTILE = "\"'></p></title></script><script>alert(1)</script><img src=x onerror=alert(2)>&amp;{0}"


def append(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def step(number, **changes):
    times = {"step_seconds": 0.1, "forward_seconds": 0.03, "backward_seconds": 0.06}
    return {"step": number, "loss": 10 / number, "audio_seconds": 5.0} | times | changes


def validation(number, wer):
    counts = {"words": 200, "substitutions": 2 * wer, "deletions": 0, "insertions": 0}
    scores = {"wer": wer, "loss": wer / 10, "score": 2 * wer} | counts
    return {"step": number} | {f"valid_{name}": value for name, value in scores.items()}


def make_run(folder, wers=(), steps=100, **changes):
    append(folder / "metrics.jsonl", *(step(n, **changes) for n in range(1, steps + 1)))
    places = (steps * (i + 1) // len(wers) for i in range(len(wers)))
    append(folder / "metrics.jsonl", *map(validation, places, wers))
    return folder


def make_full_run(folder, text):
    """One with every section, and with ``text`` wherever a user's words can stand."""
    make_run(folder, (50, 20), loss_scale=1024.0, headroom=30.0, lr=0.1)
    append(folder / "metrics.jsonl", {"step": 100, text: 1.0, f"valid_{text}": 1.0})
    append(
        folder / "events.jsonl",
        {"step": 0, "kind": "trial", "message": text, "precision": text},
        {"step": 30, "kind": "data", "message": text, "examples": [text]},
        {"step": 50, "kind": "precision", "message": text, "module": text},
        {"step": 70, "kind": text, "message": text},
    )
    append(folder / "left_out.jsonl", {"id": text, "cause": text})
    options = {"data": [text], "preset": text, text: text}
    append(folder / "config.json", {"recipe": text, "options": options, "hardware": {text: text}})
    append(folder / "summary.json", {"state": "failed", "cause": text, "commands": [text]})
    words = [[text, text], [text, "x"], [None, text], [text, None]]
    append(folder / "samples/step-00000100/transcripts.json", [{"id": text, "alignment": words}])
    return folder


class Page(HTMLParser):
    """``elements`` has the name, the attributes and the text of each element."""

    def __init__(self, path):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self._open

    @classmethod
    def of(cls, *folders):
        return cls(page.write(folders, folders[0].parent / "page.html"))

    def handle_starttag(self, name, attributes):
        self.elements.append(element := [name, dict(attributes), ""])
        if name not in ("meta", "img"):
            self._open.append(element)

    def handle_endtag(self, name):
        assert self._open.pop()[0] == name

    def handle_data(self, text):
        for element in self._open:
            element[2] += text

    def _select(self, selector):
        name, *classes = selector.split(".")
        for element in self.elements:
            if element[0] == name and set(classes) <= set(element[1].get("class", "").split()):
                yield element

    def texts(self, selector):
        return [text for _, _, text in self._select(selector)]

    def values(self, selector, attribute):
        return [attributes[attribute] for _, attributes, _ in self._select(selector)]

    @property
    def verdict(self):
        return self.texts("header")[0]
