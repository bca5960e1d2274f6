"""Generated Python programs give the same results, exceptions and state with and without `jit`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.frontend.program_grammar import check_program, generate_program


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_a_generated_program_behaves_as_in_plain_python(seed):
    program = generate_program(seed)
    difference, _ = check_program(program)
    assert difference is None, f"{program}\n{difference}"


def test_generated_programs_run_compiled():
    compiled_counts = [check_program(generate_program(seed))[1] for seed in range(20)]
    assert sum(count > 0 for count in compiled_counts) >= 5


def reuse_first_result(function):
    results = []

    def call_once(*args, **kwargs):
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return call_once


def repeat_side_effects(function):
    def call_twice(*args, **kwargs):
        function(*args, **kwargs)
        return function(*args, **kwargs)

    return call_twice


@pytest.mark.parametrize("transform", [reuse_first_result, repeat_side_effects])
def test_an_incorrect_transform_is_detected(transform):
    assert any(check_program(generate_program(seed), transform)[0] for seed in range(200))
