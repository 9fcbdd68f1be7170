"""Timings as rows of a Markdown table."""

from typing import Any

HEADER = (
    "| Job | ms | Peers, ms | Against the fastest | First call, s | Other mode, ms (first call, s) "
    "| float32, ms | Peak, GB |\n|---|--:|---|---|---|---|---|--:|"
)
# These may end at different optima, so the table shows where each one ended.
WHOLE_FITS = {
    "fit": "Log evidence",
    "held_out": "Mean test log density",
    "batch_fit": "Mean log evidence",
    "optimisation": "Minimum",
}


def _milliseconds(result: dict) -> str:
    value = 1e3 * result["later"]
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(ours: dict, peers: dict[str, dict], which: str, target: float | None) -> str:
    name = min(peers, key=lambda peer: peers[peer][which])
    value = peers[name][which] / ours[which]
    goal = "" if target is None else f" (target {target:g}×{', missed' if value < target else ''})"
    return f"{value:.2g}× {name}{goal}"


def _verdicts(ours: dict, peers: dict[str, dict], target: float | None) -> list[str]:
    verdicts = [_ratio(ours, peers, "later", target)] if peers else []
    if floor := ours["floor"]:
        verdicts.append(f"{ours['later'] / floor:,.{int(ours['later'] < 10 * floor)}f} × its floor")
    return verdicts


def row(case: Any, ours: dict, peers: dict, narrow: dict | None, narrow_peers: dict) -> str:
    """`narrow` and `narrow_peers` are the results in float32."""
    label, first, other, in_float32 = case.label, f"{ours['first']:.2f}", "", ""
    if case.job in WHOLE_FITS:
        ends = (f"{name} {r['result'][0][0]:.3f}" for name, r in {"gpbasis": ours, **peers}.items())
        label += f". {WHOLE_FITS[case.job]}: {', '.join(ends)}"
    if case.job in WHOLE_FITS and peers:
        theirs = ", ".join(f"{name} {peer['first']:.2f}" for name, peer in peers.items())
        first += f" ({theirs}): {_ratio(ours, peers, 'first', case.first_call_target)}"
    if found := ours.get("other mode"):
        mode = "eager" if case.under_jit else "jit"
        other = f"{mode} {_milliseconds(found)} ({found['first']:.2f})"
    if narrow is not None:
        in_float32 = _milliseconds(narrow)
        in_float32 += f", {_ratio(narrow, narrow_peers, 'later', None)}" if narrow_peers else ""
    cells = [
        label,
        _milliseconds(ours),
        ", ".join(f"{name} {_milliseconds(peer)}" for name, peer in peers.items()),
        "; ".join(_verdicts(ours, peers, case.target)),
        *(first, other, in_float32),
        f"{ours['peak'] / 1e9:.2f}",
    ]
    return f"| {' | '.join(cells)} |"
