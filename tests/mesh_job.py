"""A job over a mesh: `python mesh_job.py OUTPUT CASES [ADDRESS PROCESS]`. Also its inputs."""

import json
import re
import sys

import jax
import numpy as np

import gpbasis as gb
from gpbasis import bases, kernels, ops

MODELS = {
    "VFE": gb.VFE(kernels.RBF(), gb.Fixed(np.linspace(0, 5, 12))),
    "FITC": gb.FITC(kernels.RBF(), gb.Fixed(np.linspace(0, 5, 12))),
    "LinearModel": gb.LinearModel(bases.Legendre(9)),
    "many rows": gb.LinearModel(bases.BSpline(12)),
    "batch": gb.GP(kernels.RBF()),
}


def rows(n, part=slice(None), seed=0):
    random = np.random.default_rng(seed)
    u = np.sort(random.uniform(0, 5, n))
    y = 7 + np.sin(2 * u) + 0.1 * random.normal(size=n)
    slope, sd = 2 * np.cos(2 * u) + 0.2 * random.normal(size=n), 0.2 + u / 50
    return [
        gb.Obs(u[part], y[part], mask=(np.arange(n) % 11 > 0)[part]),
        gb.Obs(u[part], slope[part], op=ops.partial(0), noise=sd[part]),
    ]


def result(case, mesh=None, part=slice(None), checkpoint=None):
    if case == "batch":
        members = [rows(20 + seed + 130 * (seed > 5), seed=seed)[0] for seed in range(9)]
        return gb.fit_batch(
            MODELS[case], members, mesh=mesh, checkpoint=checkpoint
        ).log_evidence.tolist()
    fit = gb.fit(MODELS[case], rows(50_000 if case == "many rows" else 301, part), mesh=mesh)
    prediction = fit.predict([0.3, 4.0])
    return [float(fit.log_evidence), *prediction.mean, *prediction.std]


def exchanged(mesh, n):
    """The shapes that cross devices in a compiled step of a sparse fit."""
    from gpbasis.inference import engines, lbfgs, search
    from gpbasis.models.base import prepare

    model = gb.FITC(kernels.RBF(1.0, 1.0), np.linspace(0, 5, 12))
    with jax.enable_x64(True):
        dataset = prepare(model, rows(n)[0])
        objective, descents = search.begin(
            model, dataset, n, search.Settings(lbfgs.LBFGS, 9, 0, None)
        )
        engine = engines.SplitRows(jax.tree.map(np.array, objective), mesh, False)
        first = jax.tree.map(lambda a: np.asarray(a)[0], descents)
        arguments = engine._mesh, engine._specs, (lbfgs.LBFGS,), engine._objective, first, 1
        text = engines.on_shards.lower(engines._advance_together, *arguments).compile().as_text()
    lines = re.findall(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)\(", text)
    return sorted(shape for line in lines for shape in re.findall(r"\w+\[[\d,]*\]", line))


if __name__ == "__main__":
    output, cases, *cluster = sys.argv[1:]
    part = slice(None)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1 if cluster else 4)
    if cluster:
        address, process = cluster[0], int(cluster[1])
        jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
        part = [slice(100), slice(100, None)][process]
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    found = {
        case: [exchanged(mesh, n) for n in (40_000, 400_000)]
        if case == "exchange"
        else result(case, mesh, part, output.rsplit("/", 1)[0] + "/checkpoint")
        for case in cases.split(",")
    }
    with open(output, "w") as file:
        json.dump(found, file)
