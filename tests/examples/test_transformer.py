import json
import re

import numpy as np
import pytest

from examples import transformer
from tinygrad_nn import AdamW, CrossEntropy, manual_seed, train

WORDS = ["planet", "plasma", "stellar", "steady"]


@pytest.fixture
def arguments(tmp_path):
    rng = np.random.default_rng(0)
    articles = [{"summary": " ".join(rng.choice(WORDS, 20)), "category": "any"} for _ in range(60)]
    (tmp_path / "articles.json").write_text(json.dumps({"articles": articles}))
    return ["--data", str(tmp_path), "--width", "16", "--prompt", "pla"]


def test_predictions_are_causal():
    model = transformer.Transformer(5, 8)
    first, second = model.predict([[1, 2, 3, 4], [1, 2, 0, 4]])
    assert np.isclose(first, second, atol=1e-6).all(axis=1).tolist() == [True, True, False, False]


def test_the_step_compiles_and_agrees_with_numpy():
    losses, data = {}, transformer.windows("abcab" * 30, list("abc"))
    np.testing.assert_array_equal(data[0].ravel()[1:], data[1].ravel()[:-1])
    for backend in ("numpy", "native"):
        manual_seed(0)
        model = transformer.Transformer(3, 8)
        history = train(model, CrossEntropy(), data, AdamW(model.parameters()), epochs=4, backend=backend)
        losses[history.backend] = history.loss
    np.testing.assert_allclose(losses["native"], losses["numpy"], rtol=1e-4)


def test_short_run_outperforms_bigrams_and_generates_text(arguments, capsys):
    transformer.main([*arguments, "--epochs", "20", "--length", "70"])
    report, generated = capsys.readouterr().out.split("\n\n", 1)
    model_bits, bigram_bits = map(float, re.findall(r"\d\.\d\d\b", report.split("Held-out")[1]))
    assert model_bits < bigram_bits
    assert generated.startswith("pla") and len(generated) == len("pla") + 70 + len("\n")


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [(["--prompt", "é"], "Leave them out"), (["--abstracts", "5"], "too little text")],
)
def test_invalid_input_error_names_the_cause(arguments, extra_arguments, message):
    with pytest.raises(SystemExit, match=message):
        transformer.main([*arguments, *extra_arguments])
