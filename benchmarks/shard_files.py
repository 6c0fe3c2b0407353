"""Writing a list's clips as shards, with the libraries that users do it with, and serving them."""

import csv
import io
import json
import re
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import soundfile

COMMIT = "c0ffee00" * 5


class Clip(NamedTuple):
    path: Path
    text: str

    @property
    def seconds(self):
        return soundfile.info(self.path).duration


def clips_of(listing):
    with listing.open() as file:
        return [Clip(listing.parent / row["path"], row["text"]) for row in csv.DictReader(file)]


def in_parts(clips, count):
    size = len(clips) // count
    return [clips[start : start + size] for start in range(0, size * count, size)]


def as_dataset(clips, form="bytes", **more):
    """Make a ``datasets.Dataset`` whose audio is ``bytes``, a ``path`` or an ``array``."""
    import datasets

    datasets.disable_progress_bars()
    if form == "array":
        decoded = [soundfile.read(clip.path, dtype="float32") for clip in clips]
        audio = [{"array": samples, "sampling_rate": rate} for samples, rate in decoded]
    elif form == "path":
        audio = [{"bytes": None, "path": str(clip.path)} for clip in clips]
    else:
        audio = [{"bytes": clip.path.read_bytes(), "path": clip.path.name} for clip in clips]
    columns = {"audio": audio, "sentence": [clip.text for clip in clips], **more}
    dataset = datasets.Dataset.from_dict(columns)
    return (
        dataset if form == "array" else dataset.cast_column("audio", datasets.Audio(decode=False))
    )


def write_parquet(clips, folder, count, split="train", form="bytes", group_rows=4):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(in_parts(clips, count)):
        dataset = as_dataset(part, form, duration=[clip.seconds for clip in part])
        path = folder / f"{split}-{number:05}-of-{count:05}.parquet"
        dataset.to_parquet(path, batch_size=group_rows)
    return folder


def write_arrow(clips, folder, count):
    dataset = as_dataset(clips, duration=[clip.seconds for clip in clips])
    dataset.save_to_disk(folder, num_shards=count)
    return folder


def write_webdataset(clips, folder, count, suffix=".tar", describe=lambda clip: {"txt": clip.text}):
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(in_parts(clips, count)):
        with webdataset.TarWriter(str(folder / f"shard-{number:03}{suffix}")) as tar:
            for clip in part:
                tar.write(
                    {"__key__": clip.path.stem, "wav": clip.path.read_bytes(), **describe(clip)}
                )
    return folder


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def write_nemo(clips, folder, count, numbered=True):
    """Follow NeMo's convert_to_tarred_audio_dataset.py. Older manifests have the original paths."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, part in enumerate(in_parts(clips, count)):
        files = [(f"_data_v1_0_{clip.path.name}", clip.path.read_bytes()) for clip in part]
        write_tar(folder / f"audio_{number}.tar", files)
        for clip, (member, _) in zip(part, files, strict=True):
            entry = {"audio_filepath": member, "duration": clip.seconds, "text": clip.text}
            old = {"audio_filepath": f"/data/v1.0/{clip.path.name}"}
            lines.append(json.dumps(entry | ({"shard_id": number} if numbered else old)) + "\n")
    (folder / "tarred_audio_manifest.json").write_text("".join(lines))
    (folder / "metadata.yaml").write_text("version: 0\n")
    return folder


def write_shar(clips, folder, count, audio_format="flac"):
    import lhotse

    cuts = []
    for clip in clips:
        cut = lhotse.Recording.from_file(clip.path).to_cut()
        cut.supervisions = [
            lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=clip.text)
        ]
        cuts.append(cut)
    folder.mkdir(parents=True, exist_ok=True)
    lhotse.CutSet.from_cuts(cuts).to_shar(folder, {"recording": audio_format}, len(clips) // count)
    return folder


class Request(NamedTuple):
    method: str
    name: str
    size: int
    token: str | None


class _Handler(SimpleHTTPRequestHandler):
    """Serves a folder, and the same as the Hugging Face hub's data sets: ``OWNER/NAME`` in it."""

    def do_GET(self):
        self._answer(super().do_GET)

    def do_HEAD(self):
        self._answer(super().do_HEAD)

    def _answer(self, as_usual):
        server = self.server
        if server.failures:
            server.failures -= 1
            return self.send_error(503)
        self.path = re.sub(rf"^/datasets/([^/]+/[^/]+)/resolve/{COMMIT}", r"/\1", self.path)
        repository = re.match(r"/api/datasets/([^/]+/[^/?]+)", self.path)
        if repository:
            return self._describe(repository[1])
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return as_usual()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        is_part = span and server.knows_ranges
        with path.open("rb") as file:
            file.seek(int(span[1]) if is_part else 0)
            content = file.read(int(span[2]) + 1 - int(span[1]) if is_part else -1)
        size = len(content) if self.command == "GET" else 0
        server.requests.append(
            Request(self.command, path.name, size, self.headers["Authorization"])
        )
        return self._send(206 if is_part else 200, content, etag=path.stat().st_mtime_ns)

    def _describe(self, name):
        folder = Path(self.directory, name)
        if not folder.is_dir() or "convert" in self.path:
            return self.send_error(404)
        files = [path for path in folder.rglob("*") if path.is_file()]
        siblings = [{"rfilename": path.relative_to(folder).as_posix()} for path in files]
        return self._send(
            200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        )

    def _send(self, status, content, etag=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{etag}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Serve a folder on this machine. The server has its ``url``, and the ``requests`` so far."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.knows_ranges = True
        server.failures = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
