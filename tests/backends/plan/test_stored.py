"""Plans, and their JSON form."""

import json
from functools import partial

import numpy as np
import pytest
from cases import CASES
from graphs import graph_of
from random_graphs import random_graph

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dimensions import bind_dimensions, dimension_names, shape_at
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.plan import stored
from kernelyard.backends.plan.assemble import Step, assemble
from kernelyard.backends.plan.frame import checked_dimensions, frame_for
from kernelyard.backends.plan.instructions import Launch
from kernelyard.orchestrator.frontends.graph import read as graph_json

DOCUMENTS = [*CASES.values(), *map(random_graph, range(20))]


def _steps(graph):
    return [Step(node, *lower(node)) for node in graph.nodes]


def _stored(plan):
    return json.loads(json.dumps(stored.write(plan, lambda tensor, value: value.tobytes().hex())))


def _restored(document):
    return stored.read(document, lambda place: np.frombuffer(bytes.fromhex(place), np.uint8))


def _verdict(bind, shapes):
    try:
        return bind(shapes)
    except InputError as error:
        return str(error)


def test_a_restored_plan_has_the_same_launches_and_refusals():
    chance = np.random.default_rng(0)
    for graph in map(graph_json.read, DOCUMENTS):
        steps = _steps(graph)
        flat, whole = (_restored(_stored(assemble(graph, steps, flat))) for flat in (True, False))
        assert [(whole.kernels[it.kernel], it.nests) for it in whole.only(Launch)] == [
            (step.kernel.nests, step.binding.nests) for step in steps
        ]
        for _ in range(4):
            sizes = {name: int(chance.choice([0, 1, 2, 7])) for name in dimension_names(graph)}
            shapes = [shape_at(tensor, sizes) for tensor in graph.inputs]
            expected = _verdict(lambda shapes, graph=graph: bind_dimensions(graph, shapes), shapes)
            assert _verdict(partial(checked_dimensions, flat), shapes) == expected
            assert [it.numbers_at(sizes) for it in flat.only(Launch)] == [
                [number for nest in step.binding.nests for number in nest.numbers(sizes)] for step in steps
            ]


def _layers(g):
    x = g.input("n", 4)
    for _ in range(50):
        x = g.Tanh(g.Add(x, x))
    return x


def test_an_unaligned_read_only_weight_is_not_copied():
    graph = graph_of(lambda g: g.Add(g.input(4), g.input(4)))
    weight = np.frombuffer(bytes(17), np.float32, offset=1)
    plan = assemble(graph, _steps(graph), True).with_weights({graph.inputs[1].name: weight})
    [constant] = frame_for(plan, [(4,)]).constants
    assert constant.ctypes.data == weight.ctypes.data


@pytest.mark.parametrize(
    "damage",
    [
        lambda it: it.pop("instructions"),
        lambda it: it["instructions"].reverse(),
        lambda it: it["instructions"].append({"do": "jump"}),
        lambda it: it["instructions"].append({"do": "check_flag", "slot": 0, "messages": ["no"]}),
        lambda it: it["instructions"][-1]["slots"].append(10**6),
        lambda it: it["instructions"][-1]["numbers"].append("7"),
        lambda it: it["instructions"][-1].update(device=0),
        lambda it: it["inputs"][0].update(dtype="object"),
        lambda it: it["inputs"][0].update(shape=[3, 4]),
        lambda it: it["assigned"].append(-1),
        lambda it: it["sizes"][0][1].append(["x", "eval", [1, 2]]),
        lambda it: it["instructions"][0].update(op="Unknown"),
        lambda it: it["instructions"][0]["attributes"].update(unknown=1),
        lambda it: it["kernels"].update(k={"record": "Kernel", "fields": {}}),
    ],
)
def test_a_damaged_document_is_refused(damage):
    graph = graph_of(_layers)
    document = _stored(assemble(graph, _steps(graph), True))
    damage(document)
    with pytest.raises(stored.MALFORMED):
        _restored(document)


def test_shares_are_those_that_the_devices_option_allows():
    graph = graph_of(_layers)
    document = _stored(assemble(graph, _steps(graph), True))
    for shares in ([], [100, 1], [1] * 64):
        assert _restored(document | {"shares": shares}).shares == tuple(shares)
    for shares, words in (([3, 0], "device 1 has a share of 0"), ([1] * 65, "65 devices; the limit is 64")):
        with pytest.raises(ValueError, match=words):
            _restored(document | {"shares": shares})
