"""Files on Windows, macOS and network shares, which refuse what a Linux disk allows."""

import collections
import errno
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
from systems import hold_open, pretend

from halfstep import UsageError
from halfstep.checkpoint import bundle
from halfstep.checkpoint.store import CheckpointStore
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import pipes
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank
from halfstep.logs.journal import METRICS, Journal
from halfstep.runtime.system import files


def numbered_bundle(number):
    weights = {"weight": torch.full((3,), number)}
    return bundle.Bundle(state={"number": number}, tensors={"model": weights})


@pytest.fixture
def impatient(monkeypatch):
    """Makes a rename that is refused give up soon."""
    monkeypatch.setattr(files, "RENAME_PATIENCE_SECONDS", 0.1)


def test_writes_outlast_a_virus_scanner(tmp_path, monkeypatch):
    attempts = collections.Counter()

    def is_being_scanned(path):
        """Refuse two of every three attempts to move or delete one of the temporary files."""
        if not path.name.startswith(".") or not path.is_absolute() or not path.exists():
            return False
        attempts[path] += 1
        return attempts[path] % 3 != 0

    hold_open(monkeypatch, is_being_scanned)
    for number in (1, 2):
        files.write_atomically(tmp_path / "report.html", b"%d" % number)
        bundle.write(tmp_path / "best", numbered_bundle(number))
    with files.new_folder(tmp_path / "exported") as folder:
        folder.mkdir()
        (folder / "file").write_bytes(b"3")

    assert len(attempts) >= 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "exported", "report.html"]
    assert (tmp_path / "report.html").read_bytes() == b"2"
    assert bundle.read(tmp_path / "best").state == {"number": 2}


def test_a_file_that_stays_open_keeps_its_content(tmp_path, monkeypatch, impatient):
    target = tmp_path / "hello.wav"
    target.write_bytes(b"old")
    hold_open(monkeypatch, lambda path: path == target)
    with pytest.raises(UsageError, match=r"Cannot write .*hello\.wav.*Close"):
        files.write_output(target, b"new")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"old"


def test_an_open_checkpoint_fails_no_save_and_is_pruned_later(tmp_path, monkeypatch, impatient):
    store = CheckpointStore(tmp_path)

    def save(*steps):
        for step in steps:
            store.save(step, numbered_bundle(step), keep=(), before_writing=lambda: None)
            store.finish()

    save(1)
    with monkeypatch.context() as meanwhile:
        hold_open(meanwhile, lambda path: path == store.path(1))
        save(*range(2, 8))
    assert store.steps() == [1, 3, 4, 5, 6, 7]
    save(8)
    assert store.steps() == [4, 5, 6, 7, 8]


def test_eviction_skips_a_shard_that_another_run_maps(tones, tmp_path, monkeypatch):
    sources = [Source(tones.with_name("clip0.wav"))]

    def cached_shard(bands, limit_bytes):
        cache = FeatureCache(limit_bytes, tmp_path)
        return cache.features(sources, Filterbank(bands=bands)).shards[0]

    mapped = cached_shard(bands=20, limit_bytes=10**7)
    unused = cached_shard(bands=30, limit_bytes=10**7)
    os.utime(mapped.with_suffix(".npy"), (1, 1))  # the oldest, and so the first to be evicted
    hold_open(monkeypatch, lambda path: path == mapped)

    cached_shard(bands=40, limit_bytes=1)

    assert mapped.with_suffix(".npy").exists()
    assert not unused.exists()


@pytest.mark.parametrize(("code", "is_saved"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_share_without_fsync_is_usable_but_a_failing_disk_is_not(
    tmp_path, monkeypatch, code, is_saved
):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with nullcontext() if is_saved else pytest.raises(OSError):
        bundle.write(tmp_path / "step", numbered_bundle(1))
    assert (tmp_path / "step").exists() == is_saved


def test_macos_flushes_the_drive_too(tmp_path, monkeypatch):
    requests = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, request: requests.append(request))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    pretend(monkeypatch, "darwin", files)
    files.write_atomically(tmp_path / "file", b"")
    assert requests == [fcntl.F_FULLFSYNC]


@pytest.mark.parametrize(
    ("platform", "place"),
    [("linux", ".cache"), ("darwin", "Library/Caches"), ("win32", "AppData/Local")],
)
def test_the_cache_is_where_each_system_keeps_them(monkeypatch, platform, place):
    for name in ("HALFSTEP_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    pretend(monkeypatch, platform, files)
    assert files.cache_dir() == Path.home() / place / "halfstep"


def test_outputs_that_differ_only_in_case_collide_on_a_mac(tmp_path, monkeypatch):
    pretend(monkeypatch, "linux", files)
    assert len(files.output_paths(tmp_path, ["a/Take.wav", "b/take.wav"], ".txt")) == 2
    pretend(monkeypatch, "darwin", files)
    with pytest.raises(UsageError, match="would both give"):
        files.output_paths(tmp_path, ["a/Take.wav", "b/take.wav"], ".txt")


def test_stored_paths_can_be_read_on_every_system():
    stored = files.json_bytes([PureWindowsPath("openai/whisper-tiny"), Path("caf\udce9"), "щ"])
    assert json.loads(stored.decode()) == ["openai/whisper-tiny", "caf\udce9", "щ"]


def test_a_windows_decoding_command_keeps_its_backslashes(tones, tmp_path, monkeypatch):
    (tmp_path / "audio").mkdir()
    clip = Path(shutil.copy(tones.with_name("clip0.wav"), tmp_path / "audio"))
    pretend(monkeypatch, "win32", pipes)
    assert pipes.source(r"bin\sox.exe audio\clip0.wav -t wav -", [tmp_path]) == Source(clip)


def test_a_new_folders_subfolders_are_flushed_too(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(files, "sync", flushed.append)
    with files.new_folder(tmp_path / "model") as folder:
        (folder / "encoder").mkdir(parents=True)
        (folder / "encoder" / "weights").write_bytes(b"1")
    assert set(flushed) == {folder, folder / "encoder", folder / "encoder" / "weights"}


@pytest.mark.parametrize("written_steps", [0, 1])
def test_a_rollback_on_a_full_disk_leaves_each_step_in_the_log_once(
    written_steps, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    journal = Journal(tmp_path)
    with monkeypatch.context() as full_disk:
        for step in (1, 2, 3):
            if step > written_steps:
                full_disk.setattr(Path, "open", refuse)
            journal.log_metrics({"step": step})
            if step == 2:
                sizes = journal.sizes()
    journal.truncate(sizes)
    journal.log_metrics({"step": 3})

    lines = (tmp_path / METRICS).read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]
