import pytest

from tinygrad_nn.compiler.backend import UnsupportedOpError
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.codegen.target import get_host_target


@pytest.fixture(params=["x86-64-v3", "x86-64", "64-byte vectors"])
def other_cpu(request, monkeypatch):
    if request.param == "64-byte vectors":  # the schedule of a large AVX-512 machine, which any CPU can run
        target = get_host_target()._replace(vector_bytes=64, register_count=32, core_count=7)
        with override_settings(target=target):
            yield
        return
    monkeypatch.setenv("TINYGRAD_NN_CPU", request.param)
    try:
        get_host_target()
    except UnsupportedOpError as reason:
        pytest.skip(str(reason))
    yield
