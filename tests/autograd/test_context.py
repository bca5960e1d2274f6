from concurrent.futures import ThreadPoolExecutor

import pytest

from tinygrad_nn import Tensor, no_grad
from tinygrad_nn.autograd.context import context, override_context


def is_recording():
    return (Tensor(1.0, requires_grad=True) * 2).requires_grad


def test_no_grad_nests_and_exits_on_an_exception():
    with pytest.raises(KeyError), no_grad():
        with no_grad():
            assert not is_recording()
        assert not is_recording()
        raise KeyError
    assert is_recording()


def test_no_grad_as_decorator():
    decorated = no_grad()(is_recording)
    assert (decorated(), decorated(), is_recording()) == (False, False, True)


def test_no_grad_is_thread_local():
    with no_grad(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_recording).result()


def test_out_of_order_exit_restores_only_its_own_flag():
    block = no_grad()
    with override_context(differentiating=True):
        block.__enter__()
    block.__exit__(None, None, None)
    assert is_recording()
    assert not context.differentiating
