"""Time gpbasis beside its peers, each in a process and an environment of its own."""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from environments import ENVIRONMENT_OF, HERE, interpreter

# These settings slow NumPy's BLAS, which would flatter gpbasis.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
AGREEMENT = {"float64": 1e-6, "float32": 1e-2}
# These may end at different optima, so the table shows where each one ended.
WHOLE_FITS = {
    "fit": "Log evidence",
    "held_out": "Mean test log density",
    "batch_fit": "Mean log evidence",
    "optimisation": "Minimum",
}


def measure(library: str, index: int, job: str, options: argparse.Namespace) -> dict | None:
    module = f"with_{library.lower().replace('-', '_')}"
    if f"\ndef {job}(" not in (HERE / "libraries" / f"{module}.py").read_text("utf-8"):
        return None
    variables = {name: value for name, value in os.environ.items() if name not in UNSET}
    variables |= {"BENCHMARK_DEVICE": options.device, "BENCHMARK_DTYPE": options.dtype}
    variables["JAX_PLATFORMS"] = "cpu" if options.device == "cpu" else "cuda,cpu"
    python = interpreter(library, options.jax_python, options.device)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "result"
        command = [python, HERE / "measure.py", module, str(index), options.data or ".", output]
        subprocess.run(command, env=variables, check=True)
        return pickle.loads(output.read_bytes())


def disagreement(ours: list[list], theirs: list[list], dtype: str) -> str | None:
    for a, b in zip(ours, theirs, strict=True):
        error = max(abs(u - v) for u, v in zip(a, b, strict=True)) / max(map(abs, a))
        if not error <= AGREEMENT[dtype]:
            return f"relative difference {error:.1e}"
    return None


def milliseconds(result: dict) -> str:
    value = 1e3 * result["later"]
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(ours: dict, peers: dict[str, dict], which: str, target: float | None) -> str:
    name = min(peers, key=lambda peer: peers[peer][which])
    value = peers[name][which] / ours[which]
    goal = "" if target is None else f" (target {target:g}×{', missed' if value < target else ''})"
    return f"{value:.2g}× {name}{goal}"


def report(case: Any, results: dict[str, dict]) -> str:
    ours = results["gpbasis"]
    peers = {name: result for name, result in results.items() if name != "gpbasis"}
    times = ", ".join(f"{name} {milliseconds(peer)}" for name, peer in peers.items())
    label = case.label
    if case.job in WHOLE_FITS:
        label += f". {WHOLE_FITS[case.job]}: " + ", ".join(
            f"{n} {r['result'][0][0]:.4f}" for n, r in results.items()
        )
    cells = [label, milliseconds(ours), times]
    verdicts = [ratio(ours, peers, "later", case.target)] if peers else []
    if floor := ours["floor"]:
        verdicts.append(f"{ours['later'] / floor:,.{int(ours['later'] < 10 * floor)}f} × its floor")
    cells.append("; ".join(verdicts))
    first = f"{ours['first']:.2f}"
    if case.job in WHOLE_FITS and peers:
        first += " (" + ", ".join(f"{n} {peer['first']:.2f}" for n, peer in peers.items()) + ")"
        first += ": " + ratio(ours, peers, "first", case.first_call_target)
    return "| " + " | ".join([*cells, first, f"{ours['peak'] / 1e9:.2f}"]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows that match this")
    parser.add_argument("--peers", nargs="*", default=list(ENVIRONMENT_OF)[1:])
    parser.add_argument("--data", help="a folder with the UCI sets, for the whole fits")
    default_python = sys.executable if sys.version_info >= (3, 12) else "python3.12"
    parser.add_argument("--jax-python", default=default_python, help="Python 3.12 or later")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--float32", dest="dtype", action="store_const", const="float32", default="float64"
    )
    options = parser.parse_args()

    for library in ["gpbasis", *options.peers]:
        interpreter(library, options.jax_python, options.device)
    ours = interpreter("gpbasis", options.jax_python, options.device)
    if Path(sys.prefix) != ours.parents[1]:
        # The cases need NumPy, which a fresh machine has only in the environments.
        sys.exit(subprocess.run([ours, *sys.argv], check=False).returncode)

    from cases import CASES

    print("| Job | gpbasis, ms | Peers, ms | Against the fastest | First call, s | Peak, GB |")
    print("|---|--:|---|---|---|--:|")
    failures = []
    for index, case in enumerate(CASES):
        if not re.search(options.pattern, case.label) or (case.source and not options.data):
            continue
        libraries = ["gpbasis", *(options.peers if case.target else [])]
        results = {
            name: result
            for name in libraries
            if (result := measure(name, index, case.job, options))
        }
        for name, result in results.items() if case.job not in WHOLE_FITS else ():
            if fault := disagreement(results["gpbasis"]["result"], result["result"], options.dtype):
                failures.append(f"{case.label}: {name} disagrees, {fault}")
        print(report(case, results), flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
