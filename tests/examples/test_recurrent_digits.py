import re

import pytest

from examples import recurrent_digits


@pytest.mark.parametrize("layer", ["gru", "lstm"])
def test_a_short_run_learns_and_saves_a_figure(layer, tmp_path, capsys):
    recurrent_digits.main(["--layer", layer, "--epochs", "6", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert float(re.search(r"test accuracy (\S+)%, backend", printed)[1]) > 80
    assert layer.upper() in printed and str(tmp_path / "recurrent_digits.png") in printed
    assert (tmp_path / "recurrent_digits.png").read_bytes().startswith(b"\x89PNG")
