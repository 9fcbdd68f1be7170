"""The Python blocks of each page run as one program."""

import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PROGRAMS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
PROGRAMS["example.py"] = (ROOT / "notebooks" / "example.py").read_text("utf-8")


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_runs_and_prints_no_nan(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(PROGRAMS[name], name, "exec"), {"__name__": __name__})
    finally:
        jax.config.update("jax_enable_x64", False)
        plt.close("all")
    assert not re.search(r"\bnan\b", capsys.readouterr().out)
