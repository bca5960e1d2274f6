import re
from pathlib import Path

from scipy import special

from tinygrad_nn.autograd.numpy_dispatch import IMPLEMENTATIONS, SCIPY_IMPLEMENTATIONS

DOCUMENT = (Path(__file__).parents[2] / "docs" / "tensors.md").read_text(encoding="utf-8")


def test_docs_list_exactly_the_supported_numpy_functions():
    table = DOCUMENT.partition("| Arithmetic |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(?:linalg\.)?(\w+)`", table)) - {"axis", "keepdims"}
    assert listed == {function.__name__ for function in IMPLEMENTATIONS} - {"getitem"}


def test_docs_list_exactly_the_supported_scipy_functions():
    sentence = DOCUMENT.partition("From `scipy.special`,")[2].partition(".")[0]
    listed = {getattr(special, name).__name__ for name in re.findall(r"`(\w+)`", sentence)}
    assert {f"scipy.special.{name}" for name in listed} == SCIPY_IMPLEMENTATIONS.keys()
