import numpy as np
from numpy.testing import assert_array_equal

from examples import ensemble

X, Y = ensemble.make_data(np.random.default_rng(0))


def test_result_is_independent_of_thread_count_and_std_grows_away_from_the_data():
    serial, parallel = (
        ensemble.fit(X, Y, member_count=4, epochs=1000, thread_count=n, seed=0) for n in (1, 2)
    )
    mean, std = ensemble.predict_mean_and_std(parallel, X)
    assert_array_equal(mean, ensemble.predict_mean_and_std(serial, X)[0])
    assert np.abs(mean - np.sin(2 * X[:, 0])).mean() < ensemble.NOISE_STD
    assert ensemble.predict_mean_and_std(parallel, np.array([[-4.5], [4.5]]))[1].mean() > 2 * std.mean()


def test_main_saves_a_figure(tmp_path):
    ensemble.main(["--members", "2", "--epochs", "5", "--out", str(tmp_path)])
    assert (tmp_path / "ensemble.png").read_bytes().startswith(b"\x89PNG")
