"""Inputs that workers prepare come to what the driver alone would make of them."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from clusters import PROMPT_HEALTH_CHECKS, growing_cluster, wait_until
from compilers import HAS_EXP, chain, numbered
from graphs import assert_right

import kernelyard
from kernelyard.backends.loops.packed import PackedKernel
from kernelyard.backends.plan import stored
from kernelyard.orchestrator.build import prepare, preparer
from kernelyard.orchestrator.executors.local import LocalExecutor
from kernelyard.orchestrator.executors.ray_executor import RayExecutor
from kernelyard.orchestrator.ops.table import OPS

REJECT_FUSED_EXP = f"""{HAS_EXP} && grep -q '^/\\*.* \\(Tanh Exp\\|Exp Neg\\) ' "$src" && exit 1"""
WEIGHT = np.float32(0.1234567)


@pytest.fixture(autouse=True)
def only_our_ops(monkeypatch):
    for name, op in list(OPS.items()):
        if not op.built_in:
            monkeypatch.delitem(OPS, name)


@pytest.fixture
def tasks(monkeypatch):
    """Makes any input worth the workers, and gives the pickles that they are sent."""
    sent = []
    monkeypatch.setattr(preparer, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(preparer, "JOB_SECONDS", 0.005)
    for kind in (LocalExecutor, RayExecutor):

        def noting(self, number, task, queue=kind.queue):
            sent.append(pickle.dumps(task))
            queue(self, number, task)

        monkeypatch.setattr(kind, "queue", noting)
    return sent


def built(inputs, **options):
    try:
        return kernelyard.build(inputs, **options)
    except kernelyard.BuildError as error:
        return error.result


def plans(result):
    return [it and stored.write(it.plan, lambda _, value: value.tobytes()) for it in result.programs]


def counts(summary):
    return summary.graphs, summary.nodes, summary.unique, summary.splits, summary.iterations, summary.errors


def deep_file(path, layers=1400):
    ops = []
    for n in range(layers):
        first, second = ("Tanh", "Exp") if n == layers // 2 else ("Sin", "Cos")
        ops += [
            {"op": first, "inputs": [f"x{n}"], "output": f"y{n}"},
            {"op": second, "inputs": [f"y{n}"], "output": f"x{n + 1}"},
        ]
    inputs = [{"name": "x0", "dtype": "float32", "shape": [37]}]
    path.write_text(json.dumps({"inputs": inputs, "ops": ops, "outputs": [f"x{layers}"]}))
    return path


def test_files_come_to_the_same_plans_and_the_driver_opens_none(shop, tasks, monkeypatch):
    shop.hook(REJECT_FUSED_EXP)
    paths = [*shop.inputs(*map(numbered, range(12)), chain("Tanh", "Exp", "Neg")), deep_file(shop.folder / "deep.json")]
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "read_input", None)
        patch.setattr(prepare.Stages, "join", None)
        patch.setattr(PackedKernel, "__getattr__", lambda _, name: getattr(object(), name))
        spread = built(paths, jobs=2, trace=shop.folder / "trace")
        assert plans(built(paths)) == plans(spread)
    assert len(tasks) > 5 and spread.summary.splits > 1 and not spread.summary.errors
    assert '"cat": "prepare"' in (shop.folder / "trace").read_text()
    alone = built(paths, jobs=1, direct=False)
    assert (plans(alone), counts(alone.summary), alone.summary.compiled) == (plans(spread), counts(spread.summary), 0)
    assert_right(spread.programs[12])


def test_a_large_model_is_spread_without_its_weights(shop, tasks):
    g, weights = kernelyard.Graph(), np.full((8, 8), WEIGHT) + np.eye(8, dtype=np.float32)
    x, tied = g.input("x", [4, 8]), g.Transpose(weights, perm=(1, 0))
    expected = given = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)
    for _ in range(900):
        x, expected = g.Tanh(g.Sin(x @ tied)), np.tanh(np.sin(expected @ weights.T))
    g.output(x)
    spread = built(g, jobs=2, shared=str(shop.folder / "tier"), shared_secret="a long enough secret")
    assert len(tasks) == 3
    assert not any(WEIGHT.tobytes() in task or b"a long enough secret" in task for task in tasks)
    assert plans(spread) == plans(built(g, jobs=1))
    np.testing.assert_allclose(spread.programs[0](given)[0], expected, rtol=1e-4)


def test_what_only_the_driver_can_read_is_read_there(shop, tasks, monkeypatch):
    def graph(name, op, *more):
        ops, inputs = [{"op": op, "inputs": ["x", *more], "output": "y"}], [{"name": "x", "shape": [2]}]
        inputs[0]["dtype"] = "float32"
        (folder / name).write_text(json.dumps({"inputs": inputs, "ops": ops, "outputs": ["y"]}))

    monkeypatch.setitem(OPS, "Twice", OPS["ReLU"]._replace(built_in=False))
    kernelyard.expander("Twice")(lambda g, x: x + x)
    (folder := shop.folder / "mixed").mkdir()
    graph("a.json", "Twice")
    graph("b.json", "Add", {"value": [7654321.0, 1.0]})
    graph("c.json", "Missing")
    (folder / "d.json").write_text('{"no": "input", "password": "7654321"}')
    (folder / "e.info").write_text("{")
    spread, alone = built(folder, jobs=2), built(folder, jobs=1)
    assert tasks and not any(b"7654321" in task for task in tasks)
    assert (plans(spread), counts(spread.summary)) == (plans(alone), counts(alone.summary))
    assert spread.programs[0](np.float32([1, 2]))[0].tolist() == [2, 4]
    assert len(spread.summary.errors) == 2


def test_a_miss_is_reported_alike(shop, tasks):
    paths = shop.inputs(chain("Sin"), chain("Cos"))
    spread, alone = (built(paths, jobs=jobs, fail_on_miss=True).summary for jobs in (2, 1))
    assert tasks and spread.errors == alone.errors != []


def test_a_few_small_inputs_start_no_process(shop, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "queue", None)
    assert not built(shop.inputs(*map(numbered, range(20))), jobs=2).summary.errors


def test_the_driver_prepares_what_no_worker_can(shop, tasks, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with caplog.at_level(logging.WARNING):
        [program] = built(shop.inputs(chain("Sin", "Cos")), jobs=2).programs
    assert_right(program)
    assert ["so the driver does" in message for message in caplog.messages] == [True]


def test_a_script_needs_no_guard(shop):
    paths = shop.inputs(chain("Sin"))
    (script := shop.folder / "script.py").write_text(
        "import kernelyard\nfrom kernelyard.orchestrator.build import preparer\npreparer._WORTH_WORKERS = 0\n"
        f"print(kernelyard.build({str(paths[0])!r}, jobs=2).summary.unique)\n"
        "import sys; print([it for it in sys.modules if it.endswith(('.passes', 'orchestrator.ops', 'pydantic'))])"
    )
    assert subprocess.check_output([sys.executable, script], text=True, stderr=subprocess.STDOUT) == "1\n[]\n"


# Holds up the first process on its node that begins to prepare, and says which that is.
STALL = """
import os, sys, time
def hook(event, arguments):
    if event == "import" and arguments[0].endswith("passes.cost_split") and not os.path.exists({path!r}):
        open(own := {path!r} + str(os.getpid()), "w").write(str(os.getpid()))
        try:
            os.link(own, {path!r})
        except FileExistsError:  # another began at the same moment
            return
        time.sleep(600)
sys.addaudithook(hook)
"""


@pytest.mark.parametrize("victim", ["process", "node"])
def test_a_death_in_the_middle_of_preparing_costs_only_time(shop, tasks, monkeypatch, victim, caplog):
    (hooks := shop.folder / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(STALL.format(path=str(stalled := shop.folder / "stalled")))
    stalling = {"PYTHONPATH": os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))}
    paths = shop.inputs(*map(numbered, range(12)))

    def kill(pid=None):
        wait_until(stalled.exists)
        os.kill(pid or int(stalled.read_text()), signal.SIGKILL)

    with growing_cluster() as cluster:
        variables, pid = stalling, None
        if victim == "node":
            pytest.importorskip("ray")
            cluster.add_node(PROMPT_HEALTH_CHECKS)
            pid, variables = cluster.add_node(stalling).raylet, cluster.environment
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (killer := threading.Thread(target=kill, args=[pid])).start()
        result = built(paths, jobs=2, executor="ray" if pid else "local", trace=shop.folder / "trace")
        killer.join()
    assert "lost a worker" in (shop.folder / "trace").read_text()
    assert not any("so the driver does" in message for message in caplog.messages)
    assert plans(result) == plans(built(paths, jobs=1, executor="local", direct=False))
    assert_right(result.programs[0])
