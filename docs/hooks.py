"""A MkDocs hook that runs each notebook and makes it a page."""

import base64
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
from mkdocs.structure.files import File, Files
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    # Notebooks run side by side, and BLAS threads that share a core spin against each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for path, notebook in zip(paths, pool.map(_executed, paths), strict=True):
            for name, content in _as_files(path.stem, notebook):
                files.append(File.generated(config, f"notebooks/{name}", content=content))
            files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    files.append(File.generated(config, "changelog.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    return files


def _executed(path: Path) -> Any:
    return NotebookClient(nbformat.read(path, as_version=4), timeout=900).execute()


def _as_files(stem: str, notebook: Any) -> Iterator[tuple[str, Any]]:
    """The notebook's figures, and then its page."""
    parts = []
    for cell in notebook.cells:
        parts.append(
            cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```"
        )
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/png" in data:
                name = f"{stem}-{len(parts)}.png"
                yield name, base64.b64decode(data["image/png"])
                parts.append(f"![The figure that the code above draws]({name})")
            elif "text/html" in data:
                parts.append(f"<div>{data['text/html']}</div>")
            elif output.get("name") != "stderr":
                parts.append(f"```text\n{output.get('text') or data['text/plain']}\n```")
            elif re.search(r"\wWarning:", output.text):
                raise RuntimeError(f"The notebook {stem} warns: {output.text}")
    yield f"{stem}.md", "\n\n".join([*parts, f"[Download this notebook]({stem}.ipynb)"])
