"""Time gpbasis beside its peers, each in a process and an environment of its own."""

import argparse
import itertools
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import report
from environments import ENVIRONMENT_OF, HERE, interpreter

# These settings slow NumPy's BLAS, which would flatter gpbasis.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
AGREEMENT = {"float64": 1e-6, "float32": 1e-2}
FLOAT32_PEERS = ("tinygp", "GPJax", "GPyTorch")


def measure(library: str, cases: dict[int, Any], dtype: str, options: argparse.Namespace) -> list:
    """A result for each case, all from one new process. Empty if the library lacks the job."""
    module = f"with_{library.lower().replace('-', '_')}"
    source = (HERE / "libraries" / f"{module}.py").read_text("utf-8")
    if any(f"\ndef {case.job}(" not in source for case in cases.values()):
        return []
    variables = {name: value for name, value in os.environ.items() if name not in UNSET}
    variables |= {"BENCHMARK_DEVICE": options.device, "BENCHMARK_DTYPE": dtype}
    variables["JAX_PLATFORMS"] = "cpu" if options.device == "cpu" else "cuda,cpu"
    python = interpreter(library, options.jax_python, options.device)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "result"
        command = [python, HERE / "measure.py", module, options.data or ".", output]
        subprocess.run([*command, *map(str, cases)], env=variables, check=True)
        return pickle.loads(output.read_bytes())


def disagreements(case: Any, ours: dict, others: dict[str, dict], dtype: str) -> Iterator[str]:
    for name, theirs in others.items() if case.job not in report.WHOLE_FITS else ():
        for a, b in zip(ours["result"], theirs["result"], strict=True):
            error = max(abs(u - v) for u, v in zip(a, b, strict=True)) / max(map(abs, a))
            if not error <= AGREEMENT[dtype]:
                yield f"{case.label}, {dtype}: {name} differs by a relative {error:.1e}"


def run(cases: dict[int, Any], options: argparse.Namespace) -> Iterator[str]:
    """Print the rows of cases that share a process, and yield any disagreement."""
    wide = measure("gpbasis", cases, "float64", options)
    is_held_out = any(case.job == "held_out" for case in cases.values())
    narrow = [None] if is_held_out else measure("gpbasis", cases, "float32", options)
    for (index, case), ours, ours_narrow in zip(cases.items(), wide, narrow, strict=True):
        names, one = options.peers if case.target else [], {index: case}
        peers = {name: r for name in names for r in measure(name, one, "float64", options)}
        able = sorted(set(peers) & set(FLOAT32_PEERS), key=lambda name: peers[name]["later"])
        names = [] if case.source else able[:1]
        narrow_peers = {name: r for name in names for r in measure(name, one, "float32", options)}
        print(report.row(case, ours, peers, ours_narrow, narrow_peers), flush=True)
        other_mode = {"the other mode": ours["other mode"]} if "other mode" in ours else {}
        yield from disagreements(case, ours, peers | other_mode, "float64")
        # A deep GP's draws depend on the precision.
        if ours_narrow and case.model != "DeepGP":
            # A note and no failure: float32's larger jitter makes a slightly different model.
            for note in disagreements(case, ours, {"gpbasis": ours_narrow}, "float32"):
                print(note, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match this")
    parser.add_argument("--peers", nargs="*", default=list(ENVIRONMENT_OF)[1:])
    parser.add_argument("--data", help="a folder with the UCI sets, for the whole fits")
    default_python = sys.executable if sys.version_info >= (3, 12) else "python3.12"
    parser.add_argument("--jax-python", default=default_python, help="Python 3.12 or later")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    for library in ["gpbasis", *options.peers]:
        interpreter(library, options.jax_python, options.device)
    ours = interpreter("gpbasis", options.jax_python, options.device)
    if Path(sys.prefix) != ours.parents[1]:
        # The cases need NumPy, which a fresh machine has only in the environments.
        sys.exit(subprocess.run([ours, *sys.argv], check=False).returncode)

    from cases import CASES, SECTIONS

    def process_of(index: int) -> Any:
        # One model's verbs share a process, as they would in use.
        return index if CASES[index].model == "GP" else (CASES[index].model, CASES[index].n)

    failures = []
    for title, section in SECTIONS.items():
        chosen = [
            CASES.index(case)
            for case in section
            if re.search(options.pattern, f"{title}: {case.label}")
            and (options.data or not case.source)
        ]
        if chosen:
            print(f"\n## {title}\n\n{report.HEADER}")
        for _, indices in itertools.groupby(chosen, process_of):
            failures += run({index: CASES[index] for index in indices}, options)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
