import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.frontend import random_programs


def test_random_programs_give_the_same_results_with_jit():
    compile_counts = []

    @settings(max_examples=30)
    @given(st.integers(0, 2**31))
    def check(seed):
        compile_counts.append(random_programs.check_seed(seed))

    check()
    assert sum(map(bool, compile_counts)) >= 25


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_a_rejected_write_raises_only_in_a_call_that_reads_the_tensor():
    assert random_programs.check_seed(839)
