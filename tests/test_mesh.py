"""Several devices, and several processes, give the results of one."""

import json
import socket
import subprocess
import sys

import jax
import mesh_job
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb

slow = pytest.mark.slow


def launch(folder, cases, processes):
    cluster = [[]]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        cluster = [[address, str(process)] for process in range(processes)]
    outputs = [folder / f"{process}.json" for process in range(processes)]
    jobs = [
        subprocess.Popen([sys.executable, mesh_job.__file__, output, cases, *place])
        for output, place in zip(outputs, cluster, strict=True)
    ]
    try:
        assert [job.wait(400) for job in jobs] == [0] * processes
    finally:
        for job in jobs:
            job.kill()
    return [json.loads(output.read_text()) for output in outputs]


@pytest.mark.parametrize(
    ("cases", "processes"),
    [
        ("VFE", 1),
        ("LinearModel", 2),
        pytest.param("FITC,LinearModel,many rows,batch", 1, marks=slow),
        pytest.param("VFE,FITC,many rows,batch", 2, marks=slow),
    ],
)
def test_a_mesh_gives_the_results_of_one_device(cases, processes, tmp_path):
    for found in launch(tmp_path, cases, processes):
        for case in cases.split(","):
            assert_allclose(found[case], mesh_job.result(case), rtol=1e-6, err_msg=case)


@slow
def test_a_sparse_step_exchanges_nothing_that_grows_with_the_rows(tmp_path):
    few, many = launch(tmp_path, "exchange", 1)[0]["exchange"]
    assert "f64[12,12]" in few
    assert few == many


def test_an_exact_gp_refuses_a_mesh():
    mesh = jax.make_mesh((1,), ("devices",))
    with pytest.raises(TypeError, match="FITC"):
        gb.fit(mesh_job.MODELS["batch"], mesh_job.rows(9), mesh=mesh)


@slow
def test_the_callers_own_mesh_may_be_set():
    mesh, model = jax.make_mesh((1,), ("devices",)), gb.LinearModel(gb.bases.Legendre(2))
    data = gb.Obs(range(9), [0, 2, 3, 9, 17, 24, 37, 48, 65])
    expected = gb.fit(model, data).log_evidence
    with jax.set_mesh(mesh):
        found = gb.fit(model, data, mesh=mesh), gb.fit_batch(model, [data], mesh=mesh)[0]
        assert_allclose([fit.log_evidence for fit in found], expected)
