"""The pictures and audio of one validation, and of two others to compare it with."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from halfstep.report.analysis.record import Record
from halfstep.report.html.markup import Html, card, grid, note, tag

_TYPES = {".png": "image/png", ".wav": "audio/wav"}
_MAIN_BYTES, _OTHER_BYTES = 4 << 20, 1 << 19


def folders(run: Record) -> list[tuple[int, Path]]:
    """By step, but last the one that the run stands for. Steps that were undone are left out."""
    paths = run.folder.glob("samples/step-*")
    found = [(int(m[1]), path) for path in paths if (m := re.fullmatch(r"step-(\d+)", path.name))]
    found = [(step, path) for step, path in found if step <= run.metrics.step]
    return sorted(found, key=lambda one: ([one[0]] == run.best_steps, one[0]))


def section(run: Record) -> list[Html | None]:
    if not (found := folders(run)) or not (main := _shown(*found.pop(), _MAIN_BYTES)):
        return []
    chosen = dict.fromkeys((found[0], found[len(found) // 2]) if found else ())
    others = grid(_shown(*one, _OTHER_BYTES) for one in chosen)
    return [main, others and tag("details.more", tag("summary", "At other steps"), others)]


def _shown(step: int, folder: Path, room_bytes: int) -> Html | None:
    pictures, sounds, too_large = [], [], []
    for path in sorted(path for path in folder.glob("*") if path.suffix in _TYPES):
        with suppress(OSError):
            if (size := path.stat().st_size) > room_bytes:
                too_large.append(path.name)
                continue
            room_bytes -= size
            content = base64.b64encode(path.read_bytes()).decode()
            source = f"data:{_TYPES[path.suffix]};base64,{content}"
            if path.suffix == ".png":
                pictures.append(tag("img", src=source, alt=f"{path.stem}, at step {step:,}"))
            else:
                player = tag("audio", src=source, controls="", aria_label=path.stem)
                sounds.append(tag("figure", tag("figcaption", path.name), player))
    if not (pictures or sounds or too_large):
        return None
    rest = f"Too large for this page, in samples/{folder.name}: {', '.join(too_large)}."
    media = tag("div.media", pictures, sounds and tag("div", sounds))
    return card(f"At step {step:,}", media, note(rest) if too_large else None)
