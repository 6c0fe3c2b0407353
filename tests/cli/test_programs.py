"""The manual's whole programs, which follow the comment ``<!-- program -->``."""

import re
import runpy
from pathlib import Path

import pytest
from support import ROOT

PATTERN = re.compile(r"<!-- program -->\n```python\n(.*?)```", re.DOTALL)


def programs():
    for page in sorted(ROOT.glob("docs/*.md")):
        text = page.read_text()
        for match in PATTERN.finditer(text):
            title = re.findall(r"^##+ (.*)", text[: match.start()], re.MULTILINE) or ["top"]
            is_slow = "halfstep.integrations" in match[1]
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(match[1], id=f"{page.stem}: {title[-1]}", marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("code", list(programs()))
def test_the_program_runs_in_an_empty_folder(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(code)
    runpy.run_path("program.py", run_name="__main__")
