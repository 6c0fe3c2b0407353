"""The pictures and audio of the newest validation, and of two earlier ones to compare it with."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from halfstep.report.markup import Html, card, grid, note, tag
from halfstep.report.record import Record

_TYPES = {".png": "image/png", ".wav": "audio/wav"}
_NEWEST_BYTES, _EARLIER_BYTES = 4 << 20, 1 << 19


def folders(run: Record) -> list[tuple[int, Path]]:
    """By step, without those of later steps that a rollback or a resume has undone."""
    paths = run.folder.glob("samples/step-*")
    found = [(int(m[1]), path) for path in paths if (m := re.fullmatch(r"step-(\d+)", path.name))]
    return sorted((step, path) for step, path in found if step <= run.metrics.step)


def section(run: Record) -> list[Html | None]:
    if not (found := folders(run)) or not (newest := _shown(*found[-1], _NEWEST_BYTES)):
        return []
    chosen = dict.fromkeys((found[0], found[(len(found) - 1) // 2]))
    earlier = grid(_shown(*one, _EARLIER_BYTES) for one in chosen if one != found[-1])
    return [newest, earlier and tag("details.more", tag("summary", "Earlier in the run"), earlier)]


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
