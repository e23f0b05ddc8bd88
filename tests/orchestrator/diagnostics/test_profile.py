"""The profiler's counts, which are exact. Of its times, only what holds on any machine is checked."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from graphs import sketch, write
from networks import arguments_for, mobilenet, stated
from torch_compile import compiled

import kernelyard
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.c.profiler import CpuProfiler
from kernelyard.orchestrator.cli.main import app
from kernelyard.orchestrator.runtime.program import Program

__all__ = ["compiled"]

TESTS = Path(__file__).parents[2]
HOSTILE = "\x1b[2J<img src=x>\n\u202e"
X, W = np.ones((6, 32), "f"), np.ones((32, 16), "f")
GRAPHS = {
    "layer": lambda g: g.Exp(g.MatMul(g.input("n", 32), g.input(32, 16))),
    "lookup": lambda g: g.Gather(g.input(1000, 8), g.input(3, dtype="int32"), axis=0),
    "reverse": lambda g: g.Assign(x := g.input(8, 8), g.Transpose(x, perm=[1, 0])),
}
LOOP = """(float[n] x, int64 trips, bool up) => (float[?] y, float[n] z) {
    y = Loop(trips, , x) <body = g (int64 i, bool c, float[?] before) => (bool d, float[?] after) {
        d = Identity(c)
        longer = Concat<axis = 0>(before, x)
        after = Tanh(longer)
    }>
    z = If(up) <then_branch = a () => (float[n] p) { p = Sin(x) }, else_branch = b () => (float[n] q) { q = Cos(x) }>
}"""


@pytest.fixture(scope="module")
def programs(build_graphs):
    return build_graphs(GRAPHS)


@pytest.fixture
def run(warm_cache):
    def invoke(*words, status=0):
        words = ["run", *words, "--profile", "--repeat", 2, "--cache-dir", warm_cache, "--executor", "local"]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def counts(profile):
    return [(it.name, it.calls, it.ops, it.nodes, it.inputs, it.outputs, it.flops, it.bytes) for it in profile.kernels]


def having(profile, op):
    return [it for it in profile.kernels if op in it.ops]


@pytest.mark.parametrize("rows", [6, 1])
def test_flops_and_bytes_follow_the_sizes(programs, rows):
    profile = kernelyard.profile(programs["layer"], [X[:rows], W], repeat=3)
    [it] = profile.kernels
    assert (it.calls, it.ops, it.nodes, it.outputs) == (1, ["MatMul", "Exp"], ["t0", "t1"], [f"float32[{rows},16]"])
    assert (it.flops, it.bytes) == (rows * 16 * (2 * 32 + 1), 4 * (rows * 32 + 32 * 16 + rows * 16))
    assert 0 < it.best_seconds <= it.seconds <= profile.seconds
    assert min(it.peak_share, profile.peak_bytes, profile.peak_flops["float32"]) > 0


def test_a_lookup_counts_only_the_rows_that_it_reads(programs):
    inputs = {"x1": np.zeros(3, "i"), "x0": np.ones((1000, 8), "f")}
    [it] = kernelyard.profile(programs["lookup"], inputs, repeat=1).kernels
    assert (it.flops, it.bytes, it.limit) == (0, 2 * 3 * 8 * 4 + 3 * 4, "bytes")


def test_an_assigned_input_is_left_as_it_was_and_its_copy_is_timed(programs):
    x = np.arange(64, dtype="f").reshape(8, 8)
    profile = kernelyard.profile(programs["reverse"], [x], repeat=2)
    assert x.ravel().tolist() == list(range(64))
    assert [(it.calls, it.bytes) for it in profile.kernels if it.name == "copy"] == [(1, 512)]


def test_a_cached_plan_and_a_bundle_say_the_same(tmp_path, warm_cache):
    [path], bundle = write(tmp_path, {"layer": sketch(GRAPHS["layer"])}), tmp_path / "layer.kyb"
    built = [kernelyard.build(path, cache_dir=warm_cache, executor="local", output=bundle) for _ in range(2)]
    path.unlink()
    cold, *others = (kernelyard.profile(it.programs[0], [X, W], repeat=1) for it in (*built, kernelyard.load(bundle)))
    assert list(map(counts, others)) == [counts(cold)] * 2


@pytest.mark.parametrize("trips", [0, 5])
def test_loops_and_branches_count_what_ran(tmp_path, warm_cache, trips):
    onnx, models = pytest.importorskip("onnx"), pytest.importorskip("onnx_models")
    model = models.model(LOOP)
    model.graph.node[0].attribute[0].g.node[2].name = "squash"
    onnx.save(model, tmp_path / "loop.onnx")
    [program] = kernelyard.build(tmp_path / "loop.onnx", cache_dir=warm_cache, executor="local").programs
    profile = kernelyard.profile(program, [np.ones(7, "f"), np.array(trips), np.array(trips > 0)], repeat=1)
    assert (len(having(profile, "Sin")), len(having(profile, "Cos"))) == (trips > 0, trips == 0)
    found = [(it.calls, it.flops, it.outputs, "squash" in it.nodes) for it in having(profile, "Tanh")]
    assert found == [(5, 7 * (2 + 3 + 4 + 5 + 6), ["float32[?]"], True)] * (trips > 0)
    assert len(profile.runs) == sum(it.calls for it in profile.kernels)


def test_devices_have_their_own_runs(warm_cache):
    graph = mobilenet(2)
    [program] = kernelyard.build(graph, cache_dir=warm_cache, executor="local", devices=2, threads=2).programs
    profile = kernelyard.profile(program, arguments_for(stated(graph)), repeat=1)
    assert {it.device for it in profile.runs} == {None, 0, 1}
    assert len(profile.runs) == sum(it.calls for it in profile.kernels) > len(profile.kernels)


def test_every_instruction_set_has_peaks(build_graphs, cpu_target):
    program = build_graphs({"layer": GRAPHS["layer"]}, target=cpu_target)["layer"]
    profiler = CpuProfiler(program.module.link, program.module.artifacts, cpu_target)
    assert min(*map(profiler.flops_per_second, ("float32", "int8", "bfloat16")), profiler.bytes_per_second(0)) > 0


def test_the_command_prints_json_and_adds_the_call_to_the_trace(run, tmp_path):
    [path], trace = write(tmp_path, {"layer": sketch(GRAPHS["layer"])}), tmp_path / "trace"
    [kernel] = json.loads(run(path, "--json", "--trace", trace).stdout)["kernels"]
    assert (kernel["name"][:10], kernel["seconds"] > 0) == ("MatMul_Exp", True)
    document = json.loads(trace.read_text())
    build, call = (next(it for it in document["traceEvents"] if it.get("cat") == kind) for kind in ("build", "kernel"))
    assert call["ts"] >= build["ts"] + build["dur"]
    assert (call["name"], call["args"]["nodes"], call["args"]["flops"]) == ("MatMul Exp", ["t0", "t1"], kernel["flops"])
    assert document["otherData"]["profile"]["kernels"] == [kernel]


def test_a_bundle_is_traced_but_never_written_over(run, tmp_path, warm_cache):
    [path], bundle = write(tmp_path, {"layer": sketch(GRAPHS["layer"])}), tmp_path / "layer.kyb"
    kernelyard.build(path, cache_dir=warm_cache, executor="local", output=bundle)
    assert "would replace" in run(bundle, "--trace", bundle, status=2).stderr
    assert "warning" not in run(bundle, "--trace", tmp_path / "trace").stderr
    assert [it.get("cat") for it in json.loads((tmp_path / "trace").read_text())["traceEvents"]][-1] == "kernel"


def test_names_reach_the_terminal_and_the_report_as_text(run, tmp_path, warm_cache):
    text = json.dumps(sketch(GRAPHS["layer"])).replace('"t0"', json.dumps(HOSTILE))
    (path := tmp_path / "<b>.json").write_text(text)
    lines = run(path).stdout.splitlines()
    assert all(line.isprintable() for line in lines)
    assert any(line.endswith(r"\x1b[2J<img src=x>\n\u202e t1") for line in lines)
    CliRunner().invoke(app, ["report", "--cache-dir", str(warm_cache), "-o", str(tmp_path / "report")])
    section = (tmp_path / "report").read_text().partition('id="profiles"')[2].partition("</section>")[0]
    assert "&lt;img src=x&gt;" in section
    assert "&lt;b&gt;.json" in section
    assert "<img" not in section


def test_the_history_keeps_the_latest_profiles_until_it_is_zeroed(programs, tmp_path):
    def reported():
        CliRunner().invoke(app, ["report", "--cache-dir", str(tmp_path), "-o", str(tmp_path / "report")])
        return (tmp_path / "report").read_text().count("layer.json")

    for _ in range(7):
        kernelyard.profile(programs["layer"], [X, W], repeat=1, cache_dir=tmp_path)
    assert reported() == 5
    kernelyard.stats(tmp_path, zero=True)
    assert reported() == 0


@pytest.mark.parametrize("bundle", ["release/0.1.0/cpu.kyb", "orchestrator/runtime/bundle/version-2.kyb"])
def test_a_bundle_with_an_older_runtime_says_so(bundle):
    with pytest.raises(UsageError, match="cannot be profiled: it was built by a release that had no profiler"):
        kernelyard.profile(kernelyard.load(TESTS / bundle, "cpu").programs[0])


def test_what_is_refused(programs):
    layer = programs["layer"]
    for arguments, options, message in [
        ((layer, X), {}, "a list, or a dict"),
        ((layer, [X]), {}, "takes 2 input"),
        ((layer, [X, W]), {"repeat": 0}, "1 or more"),
        (("layer.json",), {}, "not a str"),
        ((lambda: None,), {}, "ran nothing"),
    ]:
        with pytest.raises(UsageError, match=message):
            kernelyard.profile(*arguments, **options)
    with pytest.raises(InputError, match="damaged"):
        kernelyard.profile(Program(layer.path, layer.plan._replace(notes="AAAA"), layer.module), [X, W])


def test_a_training_step_under_torch_compile(compiled):
    torch = pytest.importorskip("torch")
    w = torch.ones(32, 16, requires_grad=True)
    forward = compiled(lambda x: (x @ w).tanh())
    profile = kernelyard.profile(lambda x: forward(x).sum().backward(), [torch.ones(6, 32)], repeat=2)
    assert sorted(it.flops // (2 * 6 * 32 * 16) for it in having(profile, "MatMul")) == [1, 1]
    assert {"mm", "tanh"} <= {node for it in profile.kernels for node in it.nodes}
    assert torch.allclose(forward(torch.ones(6, 32) / 64), torch.tensor(0.5).tanh())
