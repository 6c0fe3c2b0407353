"""Choosing a folder's shards, and telling the split of each, as the ``datasets`` library does."""

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from halfstep.data.audio.source import BadShard
from halfstep.data.corpus.layouts.folders import ambiguity_error
from halfstep.data.corpus.sharded import patterns
from halfstep.data.corpus.sharded.finding import Found
from halfstep.data.corpus.sharded.listing import Lister, lines_of
from halfstep.data.corpus.split_names import split_kind
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import extras

Splits = dict[str, str | None]
"""By a file's name, its split."""

_CARD = "README.md"
_SAVED_STATE = "state.json"
_NUMBERING = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")
_ENDINGS = re.compile(r"(\.(parquet|arrow|tar|tgz|gz|jsonl?|csv|tsv|txt))+(\?.*)?$")


def choose(found: Found, names: Sequence[str]) -> tuple[Splits, list[str]]:
    """Give the splits of those of ``names`` that make up the corpus, and notes on the choice."""
    if not found.is_folder:
        return _by_names(names), []
    configs = _configs_in_card(found)
    if configs:
        config = _chosen_config(found, configs)
        splits = _of_config(config, names)
        if splits or found.config:
            others = [str(each.get("config_name")) for each in configs if each is not config]
            note = f"Of its {len(configs)} configs this is {config.get('config_name')}."
            return splits, [f"{note} DATA:{others[0]} takes another."] if others else []
    if found.config:
        chosen = [name for name in names if found.config in name.split("/")[:-1]]
        if not chosen:
            raise UsageError(f"{found.label} has no config or folder named {found.config}.")
        names = chosen
    splits = _by_names(_as_saved(found, names))
    _refuse_several_corpora(found, splits)
    return splits, []


def notes_on_other_splits(splits: Splits) -> list[str]:
    """Name the splits that lie beside a training split, and that no command takes by itself."""
    names = set(filter(None, splits.values()))
    others = sorted(name for name in names if not split_kind(name))
    if not others or "train" not in map(split_kind, names):
        return []
    return [f"Not trained on, unless given as DATA of their own: {', '.join(others)}."]


def _by_names(names: Iterable[str]) -> Splits:
    """Tell splits by names. Beside a training split, other files get a split of their own.

    That keeps them out of training, as Common Voice's ``other`` should be.
    """
    splits = {name: named_split(name) for name in names}
    if "train" not in map(split_kind, splits.values()):
        return splits
    return {name: split or _other_split(name) for name, split in splits.items()}


def _stem(name: str) -> str:
    return _NUMBERING.sub("", _ENDINGS.sub("", posixpath.basename(name))).lower()


def named_split(name: str) -> str | None:
    """Give the split that a file's nearest folder names, or else the file's own name."""
    candidates = [*reversed(name.lower().split("/")[:-1]), _stem(name)]
    return next((candidate for candidate in candidates if split_kind(candidate)), None)


def _other_split(name: str) -> str:
    folder = posixpath.basename(posixpath.dirname(name)).lower()
    return folder if folder not in ("", "data") else _stem(name) or "other"


def _refuse_several_corpora(found: Found, splits: Splits) -> None:
    """Refuse several folders that each have a training split, as those of languages do."""
    homes = set()
    for name, split in splits.items():
        if split_kind(split) == "train":
            folders = name.split("/")[:-1]
            named = [place for place, folder in enumerate(folders) if split_kind(folder)]
            homes.add("/".join(folders[: named[0]] if named else folders))
    if len(homes) > 1:
        raise ambiguity_error(found.label, "corpora", sorted(home or "." for home in homes))


def _as_saved(found: Found, names: Sequence[str]) -> list[str]:
    """Take the files that ``save_to_disk`` lists. Those beside them are the results of ``map``."""
    chosen = list(names)
    for state in found.names:
        folder = state.removesuffix(_SAVED_STATE)
        is_own = any(name.startswith(folder) and name.endswith(".arrow") for name in names)
        if posixpath.basename(state) != _SAVED_STATE or not is_own:
            continue
        try:
            files = json.loads("\n".join(_lines(found, state)))["_data_files"]
            listed = [folder + file["filename"] for file in files]
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{found.location(state)} is damaged. Restore it.") from None
        chosen = [name for name in chosen if not _is_right_in(folder, name)] + listed
    return chosen


def _is_right_in(folder: str, name: str) -> bool:
    return posixpath.dirname(name) == folder.rstrip("/")


def _lines(found: Found, name: str) -> list[str]:
    lister = Lister({})
    try:
        for shard in lister.look_at([found.location(name)]):
            return lines_of(shard, "utf-8")
    except BadShard as cause:
        lister.add_problem(name, str(cause))
    raise UsageError(f"Cannot use {found.location(name)}: {lister.problems[0].cause}.")


def _configs_in_card(found: Found) -> list[dict[str, Any]]:
    """Give the ``configs`` in the YAML at the top of a data set's card."""
    if _CARD not in found.names:
        return []
    front = re.match(r"\s*---\s*\n(.*?)\n---", "\n".join(_lines(found, _CARD)), re.DOTALL)
    if front is None or "configs:" not in front[1]:
        return []
    yaml = extras.require("yaml", "A data set's card", "pyyaml")
    try:
        configs = yaml.load(front[1], yaml.BaseLoader)["configs"]  # all strings: "no" is Norwegian
        return [config for config in configs if isinstance(config, dict)]
    except (yaml.YAMLError, KeyError, TypeError):
        raise UsageError(
            f"The YAML in {found.location(_CARD)} is damaged. Name the folder of the shards."
        ) from None


def _chosen_config(found: Found, configs: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {str(config.get("config_name")): config for config in configs}
    if found.config in by_name:
        return by_name[found.config]
    defaults = [config for config in configs if str(config.get("default")).lower() == "true"]
    default = next(iter(defaults), by_name.get("default"))
    if not found.config and (default or len(configs) == 1):
        return default or configs[0]
    source = found.label.removesuffix(f":{found.config}")
    problem = f"no config {found.config}" if found.config else "several configs"
    raise UsageError(
        f"{source} has {problem}. Choose one, as in {source}:{next(iter(by_name))}. They are: "
        f"{', '.join(by_name)}."
    )


def _of_config(config: dict[str, Any], names: Sequence[str]) -> Splits:
    folder = f"{config['data_dir']}/" if config.get("data_dir") else ""
    files = config.get("data_files") or "**"

    def matching(globs: Any) -> list[str]:
        wanted = [folder + str(glob) for glob in (globs if isinstance(globs, list) else [globs])]
        return [name for name in names if any(patterns.matches(glob, name) for glob in wanted)]

    if not isinstance(files, list) or not all(isinstance(entry, dict) for entry in files):
        return _by_names(matching(files))
    return {
        name: str(entry.get("split", "train")).lower()
        for entry in files
        for name in matching(entry.get("path"))
    }
