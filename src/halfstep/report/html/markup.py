"""HTML in which every string is text, unless ``tag`` made it."""

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias

_VOID = ("img", "meta", "link")


class Html(str):
    """Markup. Joining or formatting one gives a plain string again, which would be escaped."""


Content: TypeAlias = "str | Iterable[Content] | None"


def render(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(content).replace("\0", "\ufffd"))
    return Html("".join(map(render, content or ())))


def tag(selector: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """An element. ``selector`` is its name, and then its classes, each after a dot.

    >>> tag("td.wide", "a < b", data_row=1)
    '<td class="wide" data-row="1">a &lt; b</td>'
    """
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(filter(None, classes)) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{render(str(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in _VOID else f"{render(content)}</{name}>"))


def table(head: Sequence[Content], rows: Iterable[Sequence[Content]], style: str = "") -> Html:
    """It scrolls sideways by itself where the screen is too narrow."""
    header = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in head)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scrolls", tag(f"table.{style}", header, body))


def facts(pairs: Iterable[tuple[str, Content]], style: str = "facts") -> Html:
    """Names and values, without the names that have none."""
    return tag(f"dl.{style}", (tag("div", tag("dt", k), tag("dd", v)) for k, v in pairs if v))


def card(title: Content, *content: Content, style: str = "") -> Html:
    return tag(f"div.card.{style}", title and tag("h3", title), content)


def note(text: Content) -> Html:
    return tag("p.note", text)


def grid(cards: Iterable[Html | None]) -> Html | None:
    present = [one for one in cards if one]
    return tag("div.grid", present) if present else None
