"""The manual and the examples say what the code does."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelyard.orchestrator.importers import graph_json
from kernelyard.orchestrator.vocabulary.table import VOCABULARY

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_published_schema_is_the_readers():
    assert json.loads((ROOT / "docs/graph.schema.json").read_text()) == graph_json.GraphFile.model_json_schema()


def test_every_op_is_listed_at_its_level():
    sections = re.findall(r"\(level (\d)\)\n(.*?)^## ", (ROOT / "docs/ops.md").read_text(), re.MULTILINE | re.DOTALL)
    cells = [(line.split("|")[1], int(level)) for level, text in sections for line in text.splitlines() if "|" in line]
    listed = {name: level for cell, level in cells for name in re.findall(r"`(\w+)", cell)}
    assert listed == {name: word.level for name, word in VOCABULARY.items()}


def test_the_python_examples_run():
    code = [block for page in ("README.md", "docs/usage.md", "docs/graphs.md") for block in blocks(page, "python")]
    assert python("-c", "\n".join([*code, "print('done')"])).endswith("done\n")


def test_the_json_example_is_a_graph():
    [text] = blocks("docs/graphs.md", "json")
    assert [str(y) for y in graph_json.read(json.loads(text)).outputs] == ["float32[batch]"]


def test_the_readmes_graph_verifies():
    assert python("-m", "kernelyard", "verify", "examples/classifier.json") == "1 built, 1 run, 0 wrong\n"


def test_the_transformer_block_is_built_cached_and_right():
    first, second, *_, verdict = python("examples/transformer_block.py").splitlines()
    assert first.endswith(" 0 from the cache")
    assert " 0 kernels compiled" in second
    assert verdict == "right"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
