"""Trains a small classifier in a session, resumes it in another process, exports it, and replicates it."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import kernelyard

FEATURES, HIDDEN, CLASSES, BATCH, STEPS = 2, 32, 3, 64, 150
WEIGHTS = {"w1": (FEATURES, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}


def network(g):
    x = g.input("x", ["batch", FEATURES])
    w = {name: g.parameter(name, shape) for name, shape in WEIGHTS.items()}
    hidden = g.Tanh(x @ w["w1"] + w["b1"])
    return x, w, hidden, hidden @ w["w2"] + w["b2"]


def evaluation():
    g = kernelyard.Graph("eval")
    *_, logits = network(g)
    g.output(g.Softmax(logits))
    return g


def training():
    """One step of gradient descent with momentum, whose state is in parameters too."""
    g = kernelyard.Graph("train")
    x, w, hidden, logits = network(g)
    labels, rate = g.input("labels", ["batch"], "int32"), g.parameter("rate", [], value=0.1)
    d_logits = g.SparseSoftmaxCrossEntropyWithLogits(logits, labels, is_grad=True)
    d_hidden = g.MatMul(d_logits, w["w2"], transpose_b=True) * (1 - hidden * hidden)
    gradients = {
        "w1": g.MatMul(x, d_hidden, transpose_a=True),
        "b1": g.ReduceSum(d_hidden, axis=0),
        "w2": g.MatMul(hidden, d_logits, transpose_a=True),
        "b2": g.ReduceSum(d_logits, axis=0),
    }
    for name, gradient in gradients.items():
        velocity = g.parameter(f"{name}_velocity", WEIGHTS[name], value=0)
        g.Assign(w[name], w[name] - rate * g.Assign(velocity, 0.9 * velocity + gradient))
    g.output(g.SparseSoftmaxCrossEntropyWithLogits(logits, labels))
    return g


def spirals(first=0):
    """Points on three spirals, and which each is on. A batch depends only on its number."""
    for number in itertools.count(first):
        random = np.random.default_rng(number)
        labels, radius = random.integers(CLASSES, size=BATCH, dtype="int32"), random.uniform(0.2, 2, BATCH)
        angle = 2 * np.pi * labels / CLASSES + 2 * radius + random.normal(0, 0.15, BATCH)
        yield np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32"), labels


def random_weights(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, shape[0] ** -0.5, shape).astype("float32") for name, shape in WEIGHTS.items()}


def compiled():
    session = kernelyard.Session()
    session.compile("train", training())
    session.compile("eval", evaluation())
    return session


def train(session, batches):
    return session.sink("train", batches, STEPS, each=lambda results: float(results[0]))


def check(holds, claim):
    if not holds:
        sys.exit(f"wrong: {claim}")
    print(claim)


def resume(checkpoint):
    session = compiled()
    session.restore(checkpoint)
    print(json.dumps(train(session, spirals(STEPS))))


def main(folder):
    session, batches = compiled(), spirals()
    session.init(random_weights(0))
    first = train(session, batches)
    session.save(folder / "spirals.safetensors")
    second = train(session, batches)
    check(second[-1] < first[0] / 10, f"the loss falls from {first[0]:.3f} to {second[-1]:.3f} in {2 * STEPS} steps")

    resumed = subprocess.check_output([sys.executable, __file__, "--resume", folder / "spirals.safetensors"])
    check(json.loads(resumed) == second, f"a new process resumes at step {STEPS} to the same losses")

    x, labels = next(batches)
    [chances] = session.run("eval", x)
    session.export("eval", folder / "spirals.kyb")
    [program] = kernelyard.load(folder / "spirals.kyb").programs
    accuracy = np.mean(chances.argmax(axis=1) == labels)
    check(np.array_equal(program(x)[0], chances), f"the bundle gives the evaluation's results, {accuracy:.0%} right")

    with session.replicate(2) as replicas:
        replicas.init([random_weights(1), random_weights(2)])
        one, two = replicas.parameters(0), replicas.parameters(1)
        check(all(np.array_equal(one[name], two[name]) for name in one), "two replicas start from equal parameters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="only go on from this checkpoint, and print the losses")
    if checkpoint := parser.parse_args().resume:
        resume(checkpoint)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
