import pytest

from tinygrad_nn import cosine_schedule, step_schedule, warmup_schedule


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (step_schedule(2, 2), [2, 2, 0.2, 0.2, 0.02, 0.02]),
        (cosine_schedule(5, 3, min_lr=1), [5, 4, 2, 1, 1, 1]),
        (warmup_schedule(4, 4), [1, 2, 3, 4, 4, 4]),
        (warmup_schedule(cosine_schedule(4, 3), 2), [2, 4, 4, 3, 1, 0]),
    ],
)
def test_learning_rates_by_hand(schedule, expected):
    assert [schedule(step) for step in range(6)] == pytest.approx(expected)


@pytest.mark.parametrize("schedule", [step_schedule, cosine_schedule, warmup_schedule])
@pytest.mark.parametrize("steps", [0, 0.1])
def test_a_step_count_below_one_is_rejected(schedule, steps):
    with pytest.raises(ValueError, match="counts steps"):
        schedule(0.1, steps)
