import re

import numpy as np
from matplotlib import pyplot as plt

from examples import dates


def test_logits_depend_on_neither_padding_nor_later_outputs():
    model = dates.EncoderDecoder()
    inputs, _ = dates.make_dataset(["1 May 2000", "Monday, 25 December 2000"], ["2000-05-01", "2000-12-25"])
    (source, lengths, previous), _ = dates.make_dataset(["1 May 2000"], ["2000"])
    np.testing.assert_allclose(
        model.predict(*inputs)[:1, :4], model.predict(source, lengths, previous), atol=1e-5
    )


def test_short_run_rewrites_most_dates(tmp_path, capsys):
    dates.main(["--epochs", "3", "--dates", "3200", "--out", str(tmp_path)])
    plt.close("all")
    report = capsys.readouterr().out
    assert "Back end: native" in report and float(re.search(r"exactly: (.*)%", report)[1]) > 50
    assert (tmp_path / "dates.png").read_bytes().startswith(b"\x89PNG")
