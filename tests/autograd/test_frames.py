"""A `no_grad` block that can suspend raises. One that is merely inside a generator does not."""

import asyncio
import contextlib

import pytest

from tinygrad_nn import no_grad


def yield_inside():
    with no_grad(), contextlib.nullcontext():
        for k in range(2):
            yield 2 * k


async def await_inside():
    with no_grad():
        await asyncio.sleep(0)


def yield_outside():
    yield 0
    with contextlib.nullcontext():
        with no_grad():
            value = 1
        yield value


@contextlib.contextmanager
def disable_grad():
    with no_grad():
        yield 1


@pytest.mark.parametrize("function", [yield_inside, await_inside])
def test_suspension_inside_the_block_raises(function):
    with pytest.raises(RuntimeError, match="yield or await after it"):
        function().send(None)


def test_suspension_outside_the_block_and_context_manager_are_allowed():
    assert list(yield_outside()) == [0, 1]
    with disable_grad() as value:
        assert value == 1
