"""`explain`."""

from compilers import HAS_EXP, Workshop, chain

import kernelyard


def test_a_miss_names_the_part_of_the_key_that_differs(shop: Workshop) -> None:
    built, new = shop.many(range(2))
    shared = shop.folder / "shared"
    shop.hook("[ $1 = --version ] && exec echo 'gcc 12.3'", on="query")
    shop.build([built], shared=shared)
    stats, elsewhere = kernelyard.stats(), ("--cache-dir", "elsewhere", "--shared", shared)
    assert shop.json("explain", built, *elsewhere)["kernels"][0]["reason"] == "in the shared cache"

    shop.hook("[ $1 = --version ] && exec echo 'gcc 12.2'", on="query")
    for where in ((), elsewhere):
        changed, unseen = shop.json("explain", built, new, *where)["kernels"]
        assert not changed["hit"]
        assert [part.partition(" for ")[0] for part in changed["reason"].split(", was ")] == [
            "compiler: gcc 12.2",
            "gcc 12.3",
        ]
        assert unseen["reason"].startswith("never built")
    assert (kernelyard.stats(), len(shop.runs())) == (stats, 1)
    assert not (shop.folder / "elsewhere").exists()


def test_splits_are_shown_with_their_reasons_and_sources(shop: Workshop) -> None:
    shop.hook(f"""{HAS_EXP} && grep -q Tanh "$src" && {{ echo 'error: not today'; exit 1; }}""")
    paths = shop.inputs(chain("Tanh", "Exp"))
    shop.build(paths)
    whole, *pieces = shop.json("explain", *paths)["kernels"]
    assert whole["pieces"] == [piece["kernel"] for piece in pieces]
    assert [(piece["ops"], piece["hit"]) for piece in pieces] == [(["Tanh"], True), (["Exp"], True)]

    text = shop.run("explain", *paths)[0]
    assert "the compiler rejected it: error: not today" in text
    assert f"split into: {', '.join(whole['pieces'])}" in text
    assert (text.count("hit: in the local cache"), text.count("| const ky_kernel")) == (3, 3)
    assert "ky_kernel" not in shop.run("explain", *paths, "absent.json", "--no-source", status=1)[0]


def test_chains_are_shown_with_their_rows_and_halos_or_why_they_are_whole(shop: Workshop) -> None:
    g = kernelyard.Graph("chains")
    weights = g.input("w", [4, 3, 3, 4])
    for name, height in (("x", 16), ("y", "h")):
        first = g.ReLU(g.Conv2D(g.input(name, [1, height, 8, 4]), weights, pad_list=[1] * 4))
        g.output(g.Conv2D(first, weights, pad_list=[1] * 4, stride=[2, 2]))
    g.save(path := shop.folder / "chains.json")
    split, whole = shop.json("explain", path, "--devices", "3,1")["chains"]
    assert (split["length"], split["split"], split["shapes"]) == (2, "rows", [[1, 16, 8, 4]] * 2 + [[1, 8, 4, 4]])
    assert split["parts"] == [
        {"makes": [0, 6], "reads": [[0, 13], [0, 12]], "halos": [[0, 3], [0, 1]], "padding": [[1, 0], [1, 0]]},
        {"makes": [6, 8], "reads": [[10, 16], [11, 16]], "halos": [[3, 0], [1, 0]], "padding": [[0, 1], [0, 0]]},
    ]
    assert (whole["split"], whole["reason"], whole["shapes"][0]) == (None, "its height is dynamic", [1, "h", 8, 4])
    text = shop.run("explain", path, "--devices", "3,1", "--no-source")[0]
    assert "device 1 makes rows 6:8\n      convolution 1 reads rows 10:16, halo 3+0, padding 0+1" in text
    assert "-> [1, ?, 4, 4]\n    left whole: its height is dynamic" in text
