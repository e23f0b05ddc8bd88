"""Everything that a compile can come to, and what the build does next."""

import gc
from pathlib import Path
from typing import Any

import pytest
from clusters import alive, wait_until
from compilers import HAS_EXP, Workshop, chain, numbered
from graphs import Sketch, assert_right

import kernelyard
from kernelyard.backends.base.process import Limits
from kernelyard.backends.c import render, toolchain
from kernelyard.orchestrator.build.resplit import GeneratorError
from kernelyard.orchestrator.config.options import load_options
from kernelyard.orchestrator.diagnostics.explain import Finding, explain_paths

FUSED_EXP = """grep -q '^/\\* Tanh Exp ' "$src" """
REJECT = "{ echo 'error: not today'; exit 1; }"


def findings(paths: list[Path]) -> list[Finding]:
    return explain_paths(paths, load_options()).kernels


def assert_nothing_is_repeated(shop: Workshop, paths: list[Path], **options: Any) -> None:
    runs = shop.runs()
    again = shop.build(paths, **options)
    assert (again.hits, again.compiled, again.failed) == (again.unique, 0, 0)
    assert shop.runs() == runs


def test_artifacts_share_a_compiler_run_and_are_cached(shop: Workshop) -> None:
    paths = shop.many([*range(8), 0, 1])
    cold = shop.build(paths, jobs=1)
    assert (cold.graphs, cold.nodes, cold.unique, cold.hits, cold.compiled, cold.iterations) == (10, 10, 8, 0, 8, 1)
    assert [len(run) for run in shop.runs()] == [8]
    assert_nothing_is_repeated(shop, paths)


def test_a_split_that_the_backend_asks_for_is_no_failure(shop: Workshop) -> None:
    def crossed(g: Sketch) -> Any:
        x = g.input(9, 11)
        return g.ReduceSum(g.Mul(x, g.ReduceSum(x, axis=[0], keep_dims=True)), axis=[1])

    paths = shop.inputs(crossed)
    cold = shop.build(paths)
    assert (cold.splits, cold.failed, cold.iterations, cold.unique) == (1, 0, 2, 2)
    assert "the backend asked for a split" in str(findings(paths)[0].failure)
    assert_nothing_is_repeated(shop, paths)


@pytest.mark.parametrize("status", [1, 255])
def test_a_large_kernel_is_split_over_several_rounds_and_no_failure_is_repeated(shop: Workshop, status: int) -> None:
    shop.hook(f'[ $(wc -c < "$src") -gt 2500 ] && exit {status}')
    paths = shop.inputs(numbered(3**120, length=100))
    cold = shop.build(paths)
    assert cold.iterations >= 3
    assert cold.splits >= cold.failed >= 3
    assert 2 < cold.unique < 25
    assert_nothing_is_repeated(shop, paths)
    assert kernelyard.stats().failed == cold.failed


def test_a_failed_batch_keeps_its_innocents(shop: Workshop) -> None:
    shop.hook(f"{FUSED_EXP} && {REJECT}")
    innocents, guilty = shop.many(range(7)), shop.inputs(chain("Tanh", "Exp"))
    cold = shop.build(innocents + guilty, jobs=1)
    assert len(shop.runs()[0]) == 8
    assert (cold.failed, cold.splits, cold.unique) == (1, 1, 9)
    assert_nothing_is_repeated(shop, innocents)


@pytest.mark.parametrize(("names_a_line", "sizes"), [(True, [1, 1, 6]), (False, [4, 4])])
def test_the_split_goes_around_the_op_at_fault_or_else_in_halves(
    shop: Workshop, names_a_line: bool, sizes: list[int]
) -> None:
    line = """$(grep -n ' v[0-9]* = .*exp' "$src" | head -1 | cut -d: -f1)""" if names_a_line else "nowhere"
    shop.hook(f'{FUSED_EXP} && {{ echo "$src:{line}:1: error: no"; exit 1; }}')
    paths = shop.inputs(chain("Tanh", "Exp", "Sqrt", "Neg", "Tanh", "Abs", "Sqrt", "Neg"))
    shop.build(paths)
    whole, *rest = findings(paths)
    ops = {finding.kernel: finding.ops for finding in rest}
    assert [len(ops[piece]) for piece in whole.pieces] == sizes


def test_a_single_op_is_tried_in_its_plainest_form(shop: Workshop) -> None:
    paths = shop.inputs(chain("Exp"))
    shop.hook(f'grep -q {findings(paths)[0].kernel} "$src" && {REJECT}')
    cold = shop.build(paths)
    assert (cold.failed, cold.splits, cold.compiled, cold.iterations) == (1, 0, 1, 2)
    assert_nothing_is_repeated(shop, paths)


def test_an_op_that_never_compiles_fails_only_its_input_until_it_is_retried(shop: Workshop) -> None:
    shop.hook(f"{HAS_EXP} && {REJECT}")
    paths = shop.inputs(chain("Tanh", "Exp"), numbered(0))
    for failed in (3, 0):
        with pytest.raises(
            kernelyard.BuildError, match=r"compile failed and cannot be split.*Exp_.*not today"
        ) as raised:
            kernelyard.build(paths)
        result = raised.value.result
        assert [error["path"] for error in result.summary.errors] == [str(paths[0])]
        assert (result.programs[0], result.summary.failed) == (None, failed)
        assert_right(result.programs[1])
        shop.hook("")
    retried = shop.build(paths, retry_failures=True)
    assert (retried.hits, retried.compiled, retried.splits) == (1, 1, 0)
    assert_nothing_is_repeated(shop, paths)


MISHAPS = {
    "signal": "kill -s KILL $$",
    "disk": "{ echo 'No space left on device'; exit 1; }",
    "no object": "exit 0",
    "junk object": '{ echo junk > "$out"; exit 0; }',
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_mishap_is_retried_then_split_and_never_cached(shop: Workshop, mishap: str) -> None:
    shop.hook(f'mkdir "$here/once" 2>/dev/null && {mishap}')
    passing = shop.build(shop.many([0]))
    assert (passing.failed, passing.splits, len(shop.runs())) == (0, 0, 2)

    shop.hook(f"{FUSED_EXP} && {mishap}")
    paths = shop.inputs(chain("Tanh", "Exp"), numbered(1))
    lasting = shop.build(paths, jobs=1)
    assert (lasting.failed, lasting.splits, lasting.unique) == (1, 1, 3)

    shop.hook("")
    later = shop.build(paths)
    assert (later.splits, later.compiled, later.hits) == (0, 1, 1)


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_mishap_that_befalls_every_kernel_stops_the_build(shop: Workshop, mishap: str) -> None:
    shop.build(shop.many([99]))
    shop.hook(mishap)
    with pytest.raises(kernelyard.KernelyardError, match="even a trivial kernel fails") as raised:
        kernelyard.build(shop.many(range(10)), jobs=1)
    assert not isinstance(raised.value, kernelyard.BuildError)
    assert [len(run) for run in shop.runs()][:4] == [1, 10, 10, 1]
    assert kernelyard.stats().entries == 1


def test_a_compiler_that_always_hangs_is_given_up_at_the_user_s_limit(shop: Workshop) -> None:
    for on in ("kernels", "library"):
        shop.hook("sleep 300", on)
    with pytest.raises(kernelyard.KernelyardError, match=r"took more than 0\.3 s\nraise --timeout"):
        kernelyard.build(shop.many([0]), jobs=1, timeout=0.3)


def test_a_compiler_that_hangs_when_asked_its_version_is_killed_with_its_children(
    shop: Workshop, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(toolchain, "_ANSWER_LIMITS", Limits(1, 2**30))
    shop.hook('sleep 300 & echo $! > "$here/pid"; wait', on="query")
    with pytest.raises(kernelyard.KernelyardError, match="did not say its version and target in 1 s"):
        kernelyard.build(shop.many([0]))
    wait_until(lambda: not alive(int((shop.folder / "pid").read_text())))


def test_a_hung_compiler_is_killed_with_its_children_and_a_higher_limit_tries_again(shop: Workshop) -> None:
    shop.hook(f'{FUSED_EXP} && {{ setsid sleep 300 & echo $! > "$here/pid"; wait; }}')
    paths, shared = shop.inputs(chain("Tanh", "Exp")), shop.folder / "shared"
    cold = shop.build(paths, timeout=4, shared=shared)
    assert (cold.failed, cold.splits) == (1, 1)
    wait_until(lambda: not alive(int((shop.folder / "pid").read_text())))
    assert_nothing_is_repeated(shop, paths, timeout=4)

    shop.hook("")
    assert shop.build(paths, timeout=4, shared=shared, cache_dir=shop.folder / "elsewhere").splits == 0
    assert shop.build(paths, timeout=60).splits == 0


def test_a_compiler_that_eats_memory_is_stopped_at_the_limit(shop: Workshop) -> None:
    shop.hook(f"{FUSED_EXP} && exec dd if=/dev/zero of=/dev/null bs=700M count=1")
    paths = shop.inputs(chain("Tanh", "Exp"))
    assert shop.build(paths, compiler_memory="512MiB").splits == 1
    assert_nothing_is_repeated(shop, paths, compiler_memory="512MiB")
    shop.hook("")
    assert shop.build(paths, compiler_memory="1GiB").splits == 0


@pytest.mark.parametrize("on", ["kernels", "library", "query"])
def test_a_broken_compiler_stops_the_build_and_no_failure_is_cached(shop: Workshop, on: str) -> None:
    shop.hook("echo 'stdint.h is missing' >&2; exit 1", on)
    paths = shop.many(range(3))
    with pytest.raises(kernelyard.KernelyardError, match=r"does not work.*stdint\.h is missing") as raised:
        kernelyard.build(paths)
    assert not isinstance(raised.value, kernelyard.BuildError)
    shop.hook("", on)
    mended = shop.build(paths)
    assert (mended.splits, mended.failed, mended.unique) == (0, 0, 3)


def test_no_compiler_is_one_clear_error(shop: Workshop) -> None:
    _, said = shop.run("build", *shop.many(range(3)), env={"CC": "no-such-cc"}, status=1)
    assert said.count("\n") == 1
    assert "there is no C compiler 'no-such-cc'" in said
    assert kernelyard.stats().entries == 0


@pytest.mark.parametrize("companions", [1, 0])
def test_a_generator_that_raises_warns_and_splits_unless_strict(
    shop: Workshop, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, companions: int
) -> None:
    paths, real = shop.inputs(chain("Tanh", "Exp"), *[chain("Abs")] * companions), render.render
    with monkeypatch.context() as patch:
        patch.setattr(render, "render", lambda kernel, isa: [][0] if len(kernel.ops) > 1 else real(kernel, isa))
        with pytest.raises(GeneratorError, match="IndexError"):
            kernelyard.build(paths, strict=True, read_only=True)
        assert shop.build(paths).splits == 1
    assert caplog.text.count("the generator raised") == 1
    assert shop.build(paths).splits == 0


def test_an_object_that_does_not_load_is_not_kept(shop: Workshop) -> None:
    shop.hook("""echo 'extern int absent; int *needed = &absent;' >> "$src" """)
    paths, shared = shop.many([0]), shop.folder / "shared"
    with pytest.raises(kernelyard.KernelyardError, match="cannot be loaded"):
        kernelyard.build(paths, shared=shared)
    assert kernelyard.stats().entries == 0
    shop.hook("")
    assert shop.build(paths, shared=shared).compiled == 1
    assert_nothing_is_repeated(shop, paths, shared=shared, cache_dir=shop.folder / "elsewhere")


@pytest.mark.parametrize("enabled", [True, False])
def test_a_build_leaves_the_garbage_collector_as_it_was(shop: Workshop, enabled: bool) -> None:
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(kernelyard.BuildError):
            kernelyard.build("absent.json")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
