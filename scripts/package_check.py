"""Install halfstep outside the checkout, without extras, and use it as a new user would.

The wheel is built from the working tree. The git URL gives the last commit.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class Installation:
    """A new virtual environment in ``folder``, which is also where its commands run."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder / "venv", with_pip=True)
        self.folder = folder
        self.programs = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
        self.environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.environment |= {"HALFSTEP_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}

    def run(self, program: str, *arguments: object, status: int = 0) -> str:
        """What one of the environment's programs prints, on both streams."""
        return self.execute([str(self.programs / program), *map(str, arguments)], status)

    def execute(self, command: str | list[str], status: int = 0) -> str:
        """A string goes to the shell, as if it were pasted."""
        done = subprocess.run(
            command,
            shell=isinstance(command, str),
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode != status:
            sys.exit(f"{done.stdout}\n{command} gave status {done.returncode}, not {status}.")
        return done.stdout

    def python(self, code: str, helpers: str = "scripts") -> str:
        path = f"import pathlib, sys; sys.path.append({str(ROOT / helpers)!r})"
        return self.run("python", "-c", f"{path}\n{code}").strip()


def build_wheel(place: Installation) -> Path:
    """From a copy, so that no file left over from an earlier build gets in."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, encoding="utf-8").split("\0"):
        if (ROOT / name).is_file():
            (copy := place.folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    place.run("pip", "wheel", "--no-deps", "--wheel-dir", "dist", place.folder / "source")
    [wheel] = (place.folder / "dist").glob("halfstep-*.whl")
    return wheel


def check_contents(place: Installation) -> dict[str, bool]:
    package = Path(place.python("import halfstep; print(halfstep.__file__)")).parent
    version = place.python("import importlib.metadata as m; print(m.version('halfstep'))")
    said = place.run("halfstep", "--version").strip()
    offered = place.run("halfstep", "completion", "bash", "--line", "halfstep train con")
    return {
        "is imported from its own environment": package.resolve().is_relative_to(place.folder),
        "ships py.typed": (package / "py.typed").is_file(),
        "--version gives the installed version": said == f"halfstep {version}",
        "completes a recipe's name": "conformer" in offered.split(),
    }


def check_training(place: Installation) -> dict[str, bool]:
    place.python("import jobs; jobs.make_corpus(pathlib.Path('tones'), 40)")
    flags = ["--preset=tiny", "--steps=200", "--out=run"]
    scores = place.run("halfstep", "train", "conformer", "tones/list.csv", *flags)
    wer = re.search(r"^WER ([\d.]+)%", scores, re.MULTILINE)
    heard = place.run("halfstep", "transcribe", "run", "tones/clip0.wav")
    return {
        "trains a conformer that learns": wer is not None and float(wer[1]) < 50,
        "transcribes with it": bool(re.search(r"clip0\.wav\t\w", heard)),
        "writes report.html": (place.folder / "run" / "report.html").is_file(),
    }


def check_extra(place: Installation) -> dict[str, bool]:
    command = ["train", "wav2vec2", "tones/list.csv", "--steps=2", "--out=tuned"]
    refusal = place.run("halfstep", *command, status=2)
    if remedy := re.search(r"Run: (.+)", refusal):
        place.execute(remedy[1])
        place.python("import checkpoints; checkpoints.save_ctc(pathlib.Path('ctc'))", "tests")
        place.run("halfstep", *command, "--from=ctc", "--lora")
    works = (place.folder / "tuned" / "checkpoints").is_dir()
    return {"a missing extra gives a command that installs it": works}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--constraint", type=Path, default=ROOT / "constraints.txt")
    parser.add_argument("--only", choices=("wheel", "git"))
    options, failures = parser.parse_args(), 0
    for source in [options.only] if options.only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory(prefix="halfstep package ") as folder:
            place = Installation(Path(folder).resolve())
            wanted = build_wheel(place) if source == "wheel" else f"git+{ROOT.as_uri()}"
            print(f"Installing {wanted}", flush=True)
            place.run("pip", "install", "--constraint", options.constraint.resolve(), wanted)
            for check in (check_contents, check_training, check_extra):
                for claim, holds in check(place).items():
                    print(f"  {'ok' if holds else 'FAILED':<8}{claim}", flush=True)
                    failures += not holds
    sys.exit(f"{failures} check(s) failed." if failures else 0)


if __name__ == "__main__":
    main()
