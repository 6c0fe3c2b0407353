"""The feature cache: its keys, its budget, and what it does with damage."""

import hashlib
import os
import pickle

import numpy as np
import pytest
import soundfile
from jobs import speak

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank


@pytest.fixture
def clips(tmp_path):
    paths = [tmp_path / f"{number}.wav" for number in range(6)]
    rng = np.random.default_rng(0)
    for path in paths:
        soundfile.write(path, speak(["do", "fa", "re"], rng), 16000)
    return paths


@pytest.fixture
def reads(monkeypatch):
    """The paths of the files that are decoded during the test."""
    paths = []
    load = audio.load

    def recording_load(source, max_seconds):
        paths.append(source.path)
        return load(source, max_seconds)

    monkeypatch.setattr(audio, "load", recording_load)
    return paths


def cached(clips, budget=10**7, bands=80, speeds=(1.0, 1.1)):
    """Return each clip's features at each speed, as a loader's worker gets them from the cache."""
    cache = FeatureCache(budget, clips[0].parent / "cache")
    features = cache.features([Source(clip) for clip in clips], Filterbank(bands=bands), speeds)
    in_worker = pickle.loads(pickle.dumps(features))
    return [
        in_worker.get(file, speed) for file in range(len(clips)) for speed in range(len(speeds))
    ]


def disk_use(clips):
    return sum(path.stat().st_size for path in (clips[0].parent / "cache").iterdir())


def test_the_cache_is_keyed_by_audio_and_settings(clips, reads):
    first = cached(clips)
    assert len(first[1]) == pytest.approx(len(first[0]) / 1.1, abs=1)
    reads.clear()
    assert all(map(np.array_equal, cached(clips), first))
    assert not reads

    before = clips[2].stat()
    soundfile.write(clips[2], soundfile.read(clips[2])[0][::-1], 16000)
    os.utime(clips[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(cached(clips)[4], first[4])
    assert reads == [clips[2]]
    assert cached(clips, bands=40)[0].shape[1] == 40


def test_the_budget_holds_and_changes_no_bit(clips):
    limited = cached(clips, budget=100_000)
    assert 50_000 < disk_use(clips) <= 100_000
    assert all(map(np.array_equal, limited, cached(clips)))
    assert disk_use(clips) > 200_000
    cached(clips, budget=150_000, bands=40)
    assert disk_use(clips) <= 150_000


@pytest.mark.parametrize("suffix", ["f16", "npy"])
def test_a_damaged_cache_is_rebuilt(clips, suffix):
    expected = cached(clips)
    [file] = (clips[0].parent / "cache").glob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:200])
    assert all(map(np.array_equal, cached(clips), expected))


def test_an_unwritable_cache_is_announced_and_done_without(clips, capsys):
    (clips[0].parent / "cache").write_text("a file")
    assert len(cached(clips)) == 12
    assert "HALFSTEP_CACHE" in capsys.readouterr().err


def test_bad_levels_are_named_by_every_run(clips, capsys):
    speech, _ = soundfile.read(clips[0])
    soundfile.write(clips[1], np.stack([speech, -speech], axis=1), 16000)
    soundfile.write(clips[2], np.stack([speech, 0 * speech], axis=1), 16000)
    sources = [Source(clips[0]), Source(clips[1]), Source(clips[2]), Source(clips[2], channel=1)]
    for _ in range(2):
        features = FeatureCache(10**7, clips[0].parent / "cache").features(sources, Filterbank())
        np.testing.assert_array_equal(features.get(1), features.get(0))
        assert features.problems == {3: "it is silent"}
        assert f"only the loudest is used, in {clips[1]}." in capsys.readouterr().err


def write_as_first_release(folder, sources):
    """Make a shard of ten frames of ones for each source, with that release's names and index."""
    prefix = hashlib.sha256(f"2 {Filterbank()}".encode()).hexdigest()[:12]
    rows = []
    for number, source in enumerate(sources):
        status = source.path.stat()
        stamp = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        identity = ascii((source, stamp)).encode() + b" 1.000000"
        rows.append((hashlib.blake2b(identity, digest_size=16).digest(), 10, number * 1600))
    folder.mkdir()
    np.ones((len(sources), 10, 80), np.float16).tofile(folder / f"{prefix}-0.f16")
    fields = [("key", "V16"), ("frames", "i8"), ("offset", "i8")]
    np.save(folder / f"{prefix}-0.npy", np.array(rows, fields))


def test_the_first_releases_features_are_kept_only_where_their_audio_was_right(clips, reads):
    speech, _ = soundfile.read(clips[0])
    soundfile.write(clips[1], np.stack([speech, speech], axis=1), 16000)
    soundfile.write(clips[2], np.stack([speech, -speech], axis=1), 16000)
    soundfile.write(clips[3], speech, 16000, format="MP3")
    soundfile.write(clips[4], 0 * speech, 16000)
    sources = [Source(clip) for clip in clips]
    folder = clips[0].parent / "cache"
    write_as_first_release(folder, sources)

    FeatureCache(10**7, folder).features(sources[:3], Filterbank())  # the rest stay unchecked
    features = FeatureCache(10**7, folder).features(sources, Filterbank())
    assert np.flatnonzero(features.frames == 10).tolist() == [0, 1, 5]
    assert (features.get(5) == 1).all()
    assert features.problems == {4: "it is silent"}

    reads.clear()
    FeatureCache(10**7, folder).features(sources, Filterbank())
    assert reads == [clips[4]]
