"""A file of JSON and arrays, written atomically and read without pickle."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1


def write(path: Any, content: Any, arrays: dict[str, Any]) -> None:
    """Replace the file at `path` in one step, so that a write that dies leaves the old one."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save in.")
    manifest = json.dumps({"format": "gpbasis", "version": VERSION, "content": content})
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Any) -> tuple[Any, dict[str, np.ndarray]]:
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {n.removesuffix(".npy"): _array(archive, n) for n in archive.namelist()}
            manifest = json.loads(arrays.pop("manifest").tobytes())
            format, version, content = (manifest[key] for key in ("format", "version", "content"))
        # Damage surfaces as almost any exception, from zipfile, NumPy or json.
        except Exception as error:
            raise ValueError(
                f"{path} is damaged or truncated, or was not written by gpbasis: {error}"
            ) from error
    if format != "gpbasis" or type(version) is not int or version < 1:
        raise ValueError(f"{path} was not written by gpbasis.")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this gpbasis reads "
            f"(version {VERSION}). Upgrade gpbasis."
        )
    return content, arrays


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # The checksum is verified at the member's end, which a damaged header can stop short of.
        if member.read(1):
            raise ValueError(f"{name} is longer than its header says")
    return array
