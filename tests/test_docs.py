"""The README and the docs: their code runs, their links resolve, and their lists are complete."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
from matplotlib import pyplot as plt

from tests.test_tutorial import PAGES_WITH_OUTPUT

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_prose(page):
    return FENCE.sub("", read_page(page))


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", get_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in PAGES_WITH_OUTPUT], ids=get_page_id
)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: None)
    request.addfinalizer(lambda: plt.close("all"))
    text, namespace = read_page(page), {"__name__": "__main__"}
    if "import onnxruntime" in text:  # skip early: only the last block removes the page's directory
        pytest.importorskip("onnxruntime")
    for block in FENCE.finditer(text):
        language, code = block.groups()
        if language == "python":
            if re.search(r"import .*torch|torch\S* import|torch\.", code):
                pytest.importorskip("torch")
            padding = "\n" * text.count("\n", 0, block.start(2))  # aligns traceback line numbers
            exec(compile(padding + code, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", get_prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or target.suffix != ".md" or anchor in get_anchors(target), link


def test_reference_is_up_to_date():
    generate_reference = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["generate_reference"]
    is_up_to_date = read_page(REFERENCE) == generate_reference()  # a diff of the whole page would be slow
    assert is_up_to_date, "docs/reference.md is stale. Run: python docs/generate_reference.py"


def test_reference_has_a_signature_and_a_description_for_exactly_the_public_names():
    parts = re.split(r"^## `(.*)`$", read_page(REFERENCE), flags=re.MULTILINE)
    sections = dict(zip(["tinygrad_nn", *parts[1::2]], parts[::2], strict=True))
    for module in "tinygrad_nn", "tinygrad_nn.plot", "tinygrad_nn.sklearn":
        listed = re.findall(r"^### `(\w+)`\n\n```text\n\1\([^`]*```\n\n[^#]", sections[module], re.MULTILINE)
        assert sorted(listed) == sorted(import_module(module).__all__)


def test_reference_prints_defaults_as_source_code():
    text = " ".join(read_page(REFERENCE).split())
    assert "activation=None, *, bias=True, init=glorot_uniform, dtype=np.float32, rng=None)" in text
    assert "MSELoss(*, reduction='mean') ```" in text and " at 0x" not in text


def test_every_example_is_in_the_table():
    table = read_page(ROOT / "examples" / "README.md")
    assert [file.name for file in ROOT.glob("examples/[!_]*.py") if f"({file.name})" not in table] == []
