"""Install halfstep outside the checkout, without extras, and use it as a new user would.

The wheel is built from the working tree. The git URL gives the last commit. Each ``check_``
function returns its claims about the installation, with whether each holds.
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
        self.environment = {
            **os.environ,
            "HALFSTEP_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
        }
        self.environment.pop("PYTHONPATH", None)

    def run(self, program: str, *arguments: object, status: int = 0) -> str:
        """Run one of the environment's programs, as ``execute`` does."""
        return self.execute([str(self.programs / program), *map(str, arguments)], status)

    def execute(self, command: str | list[str], status: int = 0) -> str:
        """Run a command and return what it prints on both streams, or exit on another status.

        A string goes to the shell, as if it were pasted.
        """
        process = subprocess.run(
            command,
            shell=isinstance(command, str),
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode != status:
            sys.exit(f"{process.stdout}\n{command} gave status {process.returncode}, not {status}.")
        return process.stdout

    def python(self, code: str, helpers: str = "scripts") -> str:
        """Run code that may use ``pathlib``, and import from the checkout's folder ``helpers``."""
        preamble = f"import pathlib, sys; sys.path.append({str(ROOT / helpers)!r})"
        return self.run("python", "-c", f"{preamble}\n{code}").strip()


def working_tree_files(folder: Path) -> list[Path]:
    """List the files under a folder of the checkout that git does not ignore, relative to it."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=folder, encoding="utf-8").split("\0")
    return [Path(name) for name in names if (folder / name).is_file()]


def build_wheel(installation: Installation) -> Path:
    """Build the wheel from a copy, so that no file left over from an earlier build gets in."""
    source = installation.folder / "source"
    for file in working_tree_files(ROOT):
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, source / file)
    installation.run("pip", "wheel", "--no-deps", "--wheel-dir", "dist", source)
    [wheel] = (installation.folder / "dist").glob("halfstep-*.whl")
    return wheel


def check_contents(installation: Installation) -> dict[str, bool]:
    """Check where the package is, what it ships, and the commands that need no model."""
    package = Path(installation.python("import halfstep; print(halfstep.__file__)")).parent
    is_its_own = package.resolve().is_relative_to(installation.folder)
    data_files = [
        file for file in working_tree_files(ROOT / "src/halfstep") if file.suffix != ".py"
    ]
    has_data_files = all((package / file).is_file() for file in data_files)
    version = installation.python("import importlib.metadata as m; print(m.version('halfstep'))")
    version_line = installation.run("halfstep", "--version").strip()
    completions = installation.run("halfstep", "completion", "bash", "--line", "halfstep train con")
    return {
        "is imported from its own environment": is_its_own,
        "ships py.typed, and the report's templates, styles and scripts": has_data_files,
        "--version gives the installed version": version_line == f"halfstep {version}",
        "completes a recipe's name": "conformer" in completions.split(),
    }


def check_training(installation: Installation) -> dict[str, bool]:
    """Train a tiny recogniser on tones, and transcribe with it."""
    installation.python("import jobs; jobs.make_corpus(pathlib.Path('tones'), 40)")
    flags = ["--preset=tiny", "--steps=200", "--out=run"]
    output = installation.run("halfstep", "train", "conformer", "tones/list.csv", *flags)
    wer = re.search(r"^WER ([\d.]+)%", output, re.MULTILINE)
    transcript = installation.run("halfstep", "transcribe", "run", "tones/clip0.wav")
    return {
        "trains a conformer that learns": wer is not None and float(wer[1]) < 50,
        "transcribes with it": bool(re.search(r"clip0\.wav\t\w", transcript)),
        "writes report.html": (installation.folder / "run" / "report.html").is_file(),
    }


def check_encodings(installation: Installation) -> dict[str, bool]:
    """Read a list that is not UTF-8, which takes a dependency that nothing else imports."""
    rows = [f"clip{number}.wav,été à la forêt déjà" for number in range(10)]
    clip_list = installation.folder / "tones" / "french.csv"
    clip_list.write_text("\n".join(["path,text", *rows]), encoding="cp1252")
    output = installation.run("halfstep", "check", "tones/french.csv")
    return {"guesses a list's encoding, and says so": "1252" in output}


def check_compressed_audio(installation: Installation) -> dict[str, bool]:
    """Transcribe an MP3, which takes the newest PyAV that this Python has."""
    read = "samples, rate = soundfile.read('tones/clip0.wav')"
    installation.python(f"import soundfile; {read}; soundfile.write('clip.mp3', samples, rate)")
    transcript = installation.run("halfstep", "transcribe", "run", "clip.mp3")
    return {"transcribes an MP3": bool(re.search(r"clip\.mp3\t\w", transcript))}


def check_extra(installation: Installation) -> dict[str, bool]:
    """Ask for a recipe whose extra is missing, and follow the remedy in the error."""
    command = ["train", "wav2vec2", "tones/list.csv", "--steps=2", "--out=tuned"]
    error = installation.run("halfstep", *command, status=2)
    remedy = re.search(r"Run: (.+)", error)
    if remedy:
        installation.execute(remedy[1])
        save_model = "import checkpoints; checkpoints.save_ctc(pathlib.Path('ctc'))"
        installation.python(save_model, helpers="tests")
        installation.run("halfstep", *command, "--from=ctc", "--lora")
    has_trained = (installation.folder / "tuned" / "checkpoints").is_dir()
    return {"a missing extra gives a command that installs it": has_trained}


CHECKS = (check_contents, check_training, check_encodings, check_compressed_audio, check_extra)


def count_failures(source: str, constraints: Path) -> int:
    """Install from ``wheel`` or ``git``, print each claim, and return how many do not hold."""
    failures = 0
    with tempfile.TemporaryDirectory(prefix="halfstep package ") as folder:
        installation = Installation(Path(folder).resolve())
        requirement = build_wheel(installation) if source == "wheel" else f"git+{ROOT.as_uri()}"
        print(f"Installing {requirement}", flush=True)
        installation.run("pip", "install", "--constraint", constraints.resolve(), requirement)
        for check in CHECKS:
            for claim, holds in check(installation).items():
                print(f"  {'ok' if holds else 'FAILED':<8}{claim}", flush=True)
                if not holds:
                    failures += 1
    return failures


def main() -> None:
    """Check both ways to install, or the one that is asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--constraint", type=Path, default=ROOT / "constraints.txt")
    parser.add_argument("--only", choices=("wheel", "git"))
    arguments = parser.parse_args()
    sources = [arguments.only] if arguments.only else ["wheel", "git"]
    failures = sum(count_failures(source, arguments.constraint) for source in sources)
    if failures:
        sys.exit(f"{failures} check(s) failed.")


if __name__ == "__main__":
    main()
