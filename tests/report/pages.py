"""Made-up run folders, and a report's HTML taken apart."""

import json
from dataclasses import dataclass, field
from html.parser import HTMLParser

from halfstep.report.html import page

MARKUP = "\"'></p></title></script><script>alert(1)</script><img src=x onerror=alert(2)>&amp;{{0}}"
"""Text that would break the page wherever it was not escaped."""

_VOID_ELEMENTS = ("meta", "img")


def append(path, *lines):
    """Append JSON lines to a file, which is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def step(number, **changes):
    """A training step's line of the metrics."""
    line = {
        "step": number,
        "loss": 10 / number,
        "audio_seconds": 5.0,
        "step_seconds": 0.1,
        "forward_seconds": 0.03,
        "backward_seconds": 0.06,
    }
    return line | changes


def validation(number, wer):
    """A recogniser's validation line of the metrics."""
    return {
        "step": number,
        "valid_wer": wer,
        "valid_loss": wer / 10,
        "valid_score": 2 * wer,
        "valid_words": 200,
        "valid_substitutions": 2 * wer,
        "valid_deletions": 0,
        "valid_insertions": 0,
    }


def make_run(folder, wers=(), steps=100, **changes):
    """A run with evenly spaced validations, and with ``changes`` to every step's line."""
    metrics = folder / "metrics.jsonl"
    append(metrics, *(step(number, **changes) for number in range(1, steps + 1)))
    for count, wer in enumerate(wers, 1):
        append(metrics, validation(steps * count // len(wers), wer))
    return folder


def make_full_run(folder, text):
    """A run with every section, and with ``text`` wherever a user's words can be."""
    make_run(folder, wers=(50, 20), loss_scale=1024.0, headroom=30.0, lr=0.1)
    append(folder / "metrics.jsonl", {"step": 100, text: 1.0, f"valid_{text}": 1.0})
    trial = {"precision": text, "gflops": {text: 1.0, "fp16": 2.0}, "rejected": {"fp16": text}}
    append(
        folder / "events.jsonl",
        {"step": 0, "kind": "trial", "message": text} | trial,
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


@dataclass
class Element:
    name: str
    attributes: dict[str, str]
    source_text: str = ""
    descendants: list["Element"] = field(default_factory=list)

    @property
    def text(self):
        """All the text inside, with white space collapsed as a browser does."""
        return " ".join(self.source_text.split())

    def select(self, selector):
        """The descendants with a name and some classes, as in ``span.badge.good``."""
        name, *classes = selector.split(".")
        return [
            element
            for element in self.descendants
            if element.name == name and element.has_classes(classes)
        ]

    def has_classes(self, classes):
        return set(classes) <= set(self.attributes.get("class", "").split())

    def texts(self, selector):
        return [element.text for element in self.select(selector)]

    def values(self, selector, attribute):
        return [element.attributes[attribute] for element in self.select(selector)]

    def rows(self):
        """The texts of the cells in each row of the tables inside, without the headings."""
        return [row.texts("td") for row in self.select("tr") if row.select("td")]


class Page(Element):
    """A whole report. Reading one also checks that its tags are balanced."""

    def __init__(self, path):
        super().__init__("document", {})
        parser = _Parser(self)
        parser.feed(path.read_text(encoding="utf-8"))
        assert len(parser.open_elements) == 1

    @classmethod
    def of(cls, *folders):
        """Write the report about these runs to ``page.html`` beside the first, and read it."""
        return cls(page.write(folders, folders[0].parent / "page.html"))

    @property
    def verdict(self):
        """The text of the top of the page."""
        return self.texts("header")[0]

    def section(self, name):
        [section] = [one for one in self.select("section") if one.attributes["id"] == name]
        return section


class _Parser(HTMLParser):
    def __init__(self, root):
        super().__init__()
        self.open_elements = [root]

    def handle_starttag(self, name, attributes):
        element = Element(name, dict(attributes))
        for ancestor in self.open_elements:
            ancestor.descendants.append(element)
        if name not in _VOID_ELEMENTS:
            self.open_elements.append(element)

    def handle_endtag(self, name):
        assert self.open_elements.pop().name == name

    def handle_data(self, text):
        for element in self.open_elements:
            element.source_text += text
