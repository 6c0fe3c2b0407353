"""Fills in the report's Jinja2 templates."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from halfstep.report.analysis import phrases
from halfstep.runtime.version import VERSION

if TYPE_CHECKING:
    import jinja2


@dataclass(frozen=True)
class Section:
    """A part of the page: a template, and the data that it gets under the name ``view``."""

    title: str
    template: str
    view: object
    """``None`` or an empty list if there is nothing to show. The section is then left out."""


def render(header: Section, sections: Sequence[Section], reloads: bool) -> bytes:
    """Return a whole page in UTF-8, with the header's title as the window's."""
    template = _environment().get_template("page.html")
    text = template.render(
        header=header,
        sections=[section for section in sections if section.view],
        reloads=reloads,
    )
    # HTML cannot hold NUL, and a path that is not valid Unicode holds lone surrogates.
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace")


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # here, since many commands import the report only for the name of its file

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        counted=phrases.counted,
        duration=phrases.duration,
        number=phrases.number,
        share=phrases.share,
        thousands="{:,.0f}".format,
    )
    script = _static_file("report.js")
    environment.globals.update(
        style=_static_file("report.css"),
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=VERSION,
    )
    return environment


def _static_file(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")
