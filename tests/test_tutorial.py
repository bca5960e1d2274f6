"""The teaching pages match the output of their code, and the documented differences from PyTorch hold."""

import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt

from tinygrad_nn import GRU, SGD, CrossEntropy, Tensor

DOCS = Path(__file__).parent.parent / "docs"
PAGES_WITH_OUTPUT = ["tutorial.md", "diagnosis.md"]  # their code runs here, so test_docs.py skips it
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]\d+)?")


@pytest.mark.parametrize("page", PAGES_WITH_OUTPUT)
def test_documented_output_and_images_match_the_code(page, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: plt.close("all"))
    text, namespace = (DOCS / page).read_text(encoding="utf-8"), {}
    for code, documented in BLOCK.findall(text):
        exec(code, namespace)
        printed = capsys.readouterr().out
        assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", documented).split()
        # Another processor rounds differently, which can change the last printed digit.
        actual, expected = ([float(x) for x in NUMBER.findall(output)] for output in (printed, documented))
        assert actual == pytest.approx(expected, rel=0.02, abs=0.002)
    assert set(re.findall(r"\(images/(.*?)\)", text)) == {file.name for file in tmp_path.iterdir()}


def test_differences_from_pytorch_are_as_documented():
    torch = pytest.importorskip("torch")
    values, labels = np.random.default_rng(0).normal(size=(2, 3, 3)), np.array([[0, 1, 2], [2, 2, 0]])
    ours, theirs = Tensor(values), torch.tensor(values)
    assert ours[0].transpose(0, 1).tolist() == values[0].tolist()
    assert ours[0].swapaxes(0, 1).tolist() == theirs[0].transpose(0, 1).tolist()
    assert ours[0].repeat(2, 1).tolist() == theirs[0].repeat_interleave(2, 1).tolist()
    assert np.tile(ours[0], (2, 1)).tolist() == theirs[0].repeat(2, 1).tolist()
    assert ours.std(ddof=1).item() == pytest.approx(theirs.std().item()) != ours.std().item()
    loss = pytest.approx(torch.nn.functional.cross_entropy(theirs, torch.tensor(labels)).item())
    assert CrossEntropy(from_logits=True, axis=1)(ours, labels).item() == loss
    assert CrossEntropy(from_logits=True)(ours, labels).item() != loss
    assert [part.shape for part in GRU(3, 4)(ours)] == [(3, 4), (3, 4)]
    assert GRU(3, 4).unroll(ours)[0].shape == (2, 3, 4)
    assert [ours.max(1).tolist(), ours.argmax(1).tolist()] == [part.tolist() for part in theirs.max(1)]
    assert SGD([Tensor(0.0, requires_grad=True)]).lr == 0.1
    assert torch.optim.SGD([theirs]).defaults["lr"] == 0.001
