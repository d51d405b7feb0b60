"""Runs the code of the README, the manual and the examples, as a reader would.

The Python blocks of a page run in order and share their names. One that cannot run here follows a
comment, `<!-- compile only: the reason -->`, and is checked for syntax alone.
"""

import re
import runpy
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import matplotlib
import matplotlib.pyplot as plt
import pytest

import genbayes as gb

pytestmark = [pytest.mark.slow, pytest.mark.docs]

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
BLOCK = re.compile(
    r"(?P<marker><!-- compile only: [^\n]+ -->\s*)?^ *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


def runnable_blocks(page: Path) -> Iterator[CodeType]:
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"``` *py", text)), "Fence Python as ```python."
    for block in blocks:
        # The padding makes a traceback show the page's own lines.
        padding = "\n" * text.count("\n", 0, block.start("code"))
        code = compile(padding + textwrap.dedent(block["code"]), page, "exec")
        if not block["marker"]:
            yield code


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_code_of_a_page_runs(page):
    names = {"__name__": "__main__"}
    for code in runnable_blocks(page):
        exec(code, names)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs_and_writes_what_it_says(example, tmp_path):
    names = runpy.run_path(str(example), run_name="__main__")
    promised = re.findall(r"Writes (\w+\.\w+)", names["__doc__"])
    assert [path.name for path in tmp_path.iterdir()] == promised


def test_the_first_page_lists_every_example():
    text = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    assert [example.name for example in EXAMPLES if f"`{example.name}`" not in text] == []


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    documented = re.findall(r"^::: genbayes\.(\w+)$", text, re.MULTILINE)
    assert sorted(documented) == sorted(gb.__all__)
