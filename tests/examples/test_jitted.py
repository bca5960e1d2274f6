import numpy as np

from examples import cartpole, gan


def test_the_gan_is_compiled_and_moves_its_points_to_the_ring():
    generator, backend = gan.fit(3000, seed=0)
    radii = np.linalg.norm(
        generator.predict(np.random.default_rng(0).normal(size=(500, gan.NOISE_SIZE))), axis=1
    )
    assert backend == "native"
    assert np.median(abs(radii - gan.RADIUS)) < 0.5


def test_q_learning_is_compiled_and_outperforms_a_random_policy():
    lengths, backend = cartpole.train_agent(8000, seed=0)
    assert backend == "native"
    assert np.mean(lengths[-10:]) > 3 * np.mean(lengths[:10])


def test_environment_step_matches_the_equations_of_motion():
    state, terminated = cartpole.step_environment(np.zeros(4), 1)
    # Newton's laws for an upright rod of mass 0.1 on a cart of mass 1, pushed with 10 N for 0.02 s.
    np.testing.assert_allclose(state, [0, 0.02 * 400 / 41, 0, -0.02 * 600 / 41])
    assert not terminated
