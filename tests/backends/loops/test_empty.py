import numpy as np
from graphs import build_all, sketch


def test_an_empty_tensor_under_a_dynamic_shape_needs_no_buffer(tmp_path):
    def define(g):
        x = g.input("n")
        return g.Assign(x, g.Add(g.PadAkg(g.input(0), head=[0], tail=[0]), 1.0))

    program = build_all(tmp_path, {"empty": sketch(define)})["empty"]
    [result] = program(np.zeros(0, "f"), np.zeros(0, "f"))
    assert result.shape == (0,)
