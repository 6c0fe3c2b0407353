"""Finding the files that an argument names: a file, a pattern, a folder or a hub's data set."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from halfstep.data.corpus.sharded import patterns
from halfstep.data.shards import tars
from halfstep.data.shards.shard import suffix_of
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import remote, witnesses

TABLE_SUFFIXES = (".parquet", ".arrow")
SHARD_SUFFIXES = (*TABLE_SUFFIXES, *tars.SUFFIXES)
LIST_SUFFIXES = tuple(
    suffix + compression
    for suffix in (".csv", ".tsv", ".txt", ".json", ".jsonl")
    for compression in ("", ".gz")
)

_HUB_SOURCE = re.compile(
    r"(?P<name>[^/@:]+/[^/@:]+)(?:@(?P<revision>[^/:]+))?(?::(?P<config>[^/]+))?(?:/(?P<rest>.+))?"
)
_CONVERTED = "refs/convert/parquet"
"""The branch on which the hub keeps its own Parquet copy of a data set."""


@dataclass(frozen=True, kw_only=True)
class Found:
    """Files below one folder."""

    label: str
    """The argument, for messages."""
    root: str
    """An absolute path, or a URL."""
    names: list[str]
    """Relative to it. Those of a pattern need not exist."""
    is_folder: bool = False
    """Whether these are all that it has, and not the user's choice."""
    config: str | None = None
    notes: tuple[str, ...] = ()

    def location(self, name: str) -> str:
        """Give a file's absolute path or URL."""
        return f"{self.root.rstrip('/')}/{name}"


def find(source: Path) -> Found:
    """List what an argument names, or raise ``UsageError``."""
    label = remote.url_of(source)
    if label.startswith(remote.HUB) or (remote.is_hub_name(source) and not with_config(source)):
        return _on_the_hub(label)
    configured = with_config(source)
    if configured:
        return replace(find(configured[0]), label=label, config=configured[1])

    location = label if remote.is_url(source) else source.absolute().as_posix()
    if not os.path.lexists(source) and patterns.is_pattern(label):
        return _of_pattern(label, location)
    is_file = source.is_file() or suffix_of(location) in (*SHARD_SUFFIXES, *LIST_SUFFIXES)
    if is_file and not source.is_dir():
        root, name = _split(location)
        return Found(label=label, root=root, names=[name])
    return Found(label=label, root=location, names=_names_below(location), is_folder=True)


def with_config(source: Path) -> tuple[Path, str] | None:
    """Split ``FOLDER:CONFIG``."""
    name, _, config = source.name.rpartition(":")
    if not name or os.path.lexists(source) or "?" in name:
        return None
    folder = source.with_name(name)
    is_host = remote.is_url(source) and len(source.parts) == 2
    return (folder, config) if folder.is_dir() or (remote.is_url(folder) and not is_host) else None


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each local folder from this one down with its files, but no hidden ones."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        is_deepest = len(Path(parent).relative_to(folder).parts) >= witnesses.LISTED_DEPTH
        subfolders[:] = [] if is_deepest else sorted(n for n in subfolders if n[0] != ".")
        yield parent, [name for name in names if name[0] != "."]


def _split(location: str) -> tuple[str, str]:
    """Give the folder and the name. A URL's query stays with the name, whatever it holds."""
    path, mark, query = location.partition("?") if remote.is_url(location) else (location, "", "")
    root, _, name = path.rpartition("/")
    return root or "/", name + mark + query


def _names_below(location: str) -> list[str]:
    witnesses.note(location, "names")
    if remote.is_url(location):
        try:
            return remote.names_below(location, witnesses.LISTED_DEPTH)
        except OSError as error:
            raise UsageError(
                f"Cannot list {location}: {remote.cause_of(error)}. If its server lists no "
                f"folders, name the files, as in '{location}/train-{{000..127}}.tar'."
            ) from None
    found = []
    for parent, names in walk(location):
        witnesses.note(parent, "names")
        found += [Path(parent, name).relative_to(location).as_posix() for name in names]
    return sorted(found)


def _of_pattern(label: str, location: str) -> Found:
    paths = patterns.expand(location)
    fixed_starts = [path.partition("*")[0] for path in paths]
    root, _ = _split(os.path.commonprefix(fixed_starts))  # noqa: RUF071, since these may be URLs
    names = [path.removeprefix(root).lstrip("/") for path in paths]
    if "*" in location:
        names = _matching(names, _names_below(root), label)
    return Found(label=label, root=root, names=names)


def _matching(globs: list[str], names: list[str], label: str) -> list[str]:
    matching = [name for name in names if any(patterns.matches(glob, name) for glob in globs)]
    if not matching:
        raise UsageError(f"No file matches {label}.")
    return matching


def _on_the_hub(label: str) -> Found:
    parts = _HUB_SOURCE.fullmatch(label.removeprefix(remote.HUB))
    if parts is None:
        raise UsageError(f"{label} names no data set. Give {remote.HUB}OWNER/NAME.")
    name = parts["name"]
    revision = unquote(parts["revision"] or "main")
    try:
        commit, names = _listed_on_hub(name, revision)
    except (OSError, UsageError) as error:
        here = "" if label.startswith(remote.HUB) else "does not exist here, and "
        if isinstance(error, UsageError):  # a package is missing
            raise UsageError(f"{label} {here}cannot be looked up. {error}") from None
        raise UsageError(
            f"{label} {here}cannot be had from the Hugging Face hub ({error}). A private or gated "
            "data set needs HF_TOKEN."
        ) from None

    notes = []
    has_script = any(each.endswith(f"{posixpath.basename(name)}.py") for each in names)
    has_tables = any(suffix_of(each) in TABLE_SUFFIXES for each in names)
    if has_script and not has_tables:
        try:
            commit, names = _listed_on_hub(name, _CONVERTED)
        except OSError:
            raise UsageError(
                f"{label} is defined by a loading script, which halfstep never runs. Load it with "
                "the datasets library, and save it with to_parquet."
            ) from None
        notes.append("Its loading script is not run, so this is the hub's Parquet copy.")
    notes.append(f"It is the hub's commit {commit[:8]}.")

    root = f"{remote.HUB}{name}@{commit}"
    found = Found(label=label, root=root, names=names, config=parts["config"], notes=tuple(notes))
    rest = parts["rest"]
    below = [each.removeprefix(f"{rest}/") for each in names if each.startswith(f"{rest}/")]
    if not rest:
        return replace(found, is_folder=True)
    if below:
        return replace(found, root=found.location(rest), names=below, is_folder=True)
    wanted = patterns.expand(rest)
    return replace(found, names=_matching(wanted, names, label) if "*" in rest else wanted)


def _listed_on_hub(name: str, revision: str) -> tuple[str, list[str]]:
    commit, names = remote.hub_listing(name, revision)
    witnesses.saw(f"{remote.HUB}{name}@{revision}", "commit", commit)
    return commit, names
