"""Exporters pass weights through a loop's state, and multiply each step of a sequence inside the loop."""

import numpy as np
import onnx
import pytest
from onnx_models import model, normal

import kernelyard
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.ir.control import Loop, all_ops

W, U = normal(5, 3), normal(3, 3) / 2
SIGNATURE = "(float[n, 2, 5] x, float[2, 3] h, int64 trips) => (float[2, 3] last, float[5, 3] same, float[?, 2, 3] ys)"
CELL = "a = MatMul(row, k)  b = MatMul(s, r)  sum = Add(a, b)  t = Tanh(sum)  y = Identity(t)"
TEXTS = {
    "counter": f"""{SIGNATURE} {{
        end, last, same, other, ys = Loop(trips, yes, zero, h, w, u)
            <body = b (int64 i, bool c, int64 at, float[2, 3] s, float[5, 3] k, float[3, 3] r)
            => (bool d, int64 next, float[2, 3] t, float[5, 3] k2, float[3, 3] r2, float[2, 3] y) {{
            d = Identity(c)  next = Add(at, one)  k2 = Identity(k)  r2 = Identity(r)  row = Gather(x, at)  {CELL}
        }}>
    }}""",
    "trip": f"""{SIGNATURE} {{
        last, same, ys = Loop(trips, yes, h, w) <body = b (int64 i, bool c, float[2, 3] s, float[5, 3] k)
            => (bool d, float[2, 3] t, float[5, 3] k2, float[2, 3] y) {{
            d = Identity(c)  k2 = Identity(k)  r = Identity(u)  row = Gather(x, i)  {CELL}
        }}>
    }}""",
    "listed": f"""{SIGNATURE} {{
        last, same, ys = Loop(trips, yes, h, w) <body = b (int64 i, bool c, float[2, 3] s, float[5, 3] k)
            => (bool d, float[2, 3] t, float[5, 3] k2, float[2, 3] y) {{
            d = Identity(c)  k2 = Identity(k)  r = Identity(u)
            at = Unsqueeze(i, first)  rows = Gather(x, at)  row = Squeeze(rows, first)  {CELL}
        }}>
    }}""",
    "table": """(int64 trips) => (float[?, 2, 3] ys) {
        ys = Loop(trips, yes) <body = b (int64 i, bool c) => (bool d, float[2, 3] y) {
            d = Identity(c)  row = Gather(table, i)  y = MatMul(row, w)
        }>
    }""",
    "wide": """(float[n, 2, 5] x, float[5, 50000] k, int64 trips) => (float[?, 1, 1] ys) {
        ys = Loop(trips, yes) <body = b (int64 i, bool c) => (bool d, float[1, 1] y) {
            d = Identity(c)  row = Gather(x, i)  scores = MatMul(row, k)  y = ReduceMax(scores)
        }>
    }""",
    "scan": f"""{SIGNATURE} {{
        last, same, ys = Scan(h, w, x) <num_scan_inputs = 1, body = b (float[2, 3] s, float[5, 3] k, float[2, 5] row)
            => (float[2, 3] t, float[5, 3] k2, float[2, 3] y) {{ k2 = Identity(k)  r = Identity(u)  {CELL} }}>
    }}""",
    "swapped": """(float[3] x, float[3] h, int64 trips) => (float[3] p, float[3] q) {
        p, q = Loop(trips, yes, x, h) <body = b (int64 i, bool c, float[3] s, float[3] t)
            => (bool d, float[3] s2, float[3] t2) { d = Identity(c)  s2 = Identity(t)  t2 = Identity(s) }>
    }""",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory, warm_cache):
    paths = [tmp_path_factory.mktemp("loops") / f"{name}.onnx" for name in TEXTS]
    for path, text in zip(paths, TEXTS.values(), strict=True):
        onnx.save(model(text, w=W, u=U, yes=True, zero=0, one=1, first=[0], table=normal(500, 2, 5)), path)
    return dict(zip(TEXTS, kernelyard.build(paths, cache_dir=warm_cache, executor="local").programs, strict=True))


@pytest.mark.parametrize("name", ["counter", "trip", "listed", "scan"])
@pytest.mark.parametrize("length", [0, 1, 7])
def test_a_cell_gives_what_each_trip_would(programs, name, length):
    x, states = normal(length, 2, 5), [normal(2, 3)]
    last, same, stack = programs[name](x, states[0], np.array(length))
    for row in x:
        states.append(np.tanh(row @ W + states[-1] @ U))
    np.testing.assert_array_equal(same, W)
    np.testing.assert_allclose(last, states[-1], atol=1e-5)
    np.testing.assert_allclose(stack, np.reshape(states[1:], (length, 2, 3)), atol=1e-5)


@pytest.mark.parametrize("name", ["counter", "trip", "listed", "scan"])
def test_a_trip_has_one_product_and_carries_no_weights(programs, name):
    [loop] = [op for op in programs[name].lowered.graph.ops if isinstance(op, Loop)]
    [body] = loop.bodies
    assert [op.name for op in all_ops(body)].count("MatMul") == 1
    assert not {x.shape for x in body.inputs} & {W.shape, U.shape}


@pytest.mark.parametrize("name", ["table", "wide"])
def test_a_product_stays_in_the_loop_if_all_its_steps_could_be_wasted_or_large(programs, name):
    assert "MatMul" not in [op.name for op in programs[name].lowered.graph.ops]


def test_a_step_past_the_end_is_still_refused(programs):
    with pytest.raises(UsageError, match="out of range"):
        programs["counter"](normal(2, 2, 5), normal(2, 3), np.array(3))


def test_states_that_change_places_are_carried(programs):
    x, h = np.float32([1, 2, 3]), np.float32([4, 5, 6])
    np.testing.assert_array_equal(programs["swapped"](x, h, np.array(3)), [h, x])
