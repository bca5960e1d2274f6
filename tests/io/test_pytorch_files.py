import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
rng = np.random.default_rng(0)


def make_image_models():
    model = nn.Sequential(
        *[nn.Conv2d(2, 3, 3), nn.BatchNorm(3), nn.ReLU(), nn.Flatten()],
        *[nn.Dropout(), nn.Dense(27, 4), nn.LayerNorm(4)],
    )
    torch_model = torch.nn.Sequential(
        *[torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU(), torch.nn.Flatten()],
        *[torch.nn.Dropout(), torch.nn.Linear(27, 4), torch.nn.LayerNorm(4)],
    )
    return model, torch_model, rng.normal(size=(6, 2, 5, 5)).astype(np.float32)


def make_text_models(class_name):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    model, torch_model = (
        library.Sequential(library.Embedding(9, 3), getattr(library, class_name)(3, 4, **options))
        for library in (nn, torch.nn)
    )
    return model, torch_model, rng.integers(9, size=(6, 5))


@pytest.mark.parametrize(
    "make", [make_image_models, lambda: make_text_models("GRU"), lambda: make_text_models("LSTM")]
)
@pytest.mark.parametrize("to_pytorch", [True, False])
def test_weights_load_in_both_directions(tmp_path, make, to_pytorch):
    torch.manual_seed(0)
    (model, torch_model, x), path = make(), tmp_path / "net.safetensors"
    model(x), torch_model(torch.from_numpy(x))  # updates the running statistics
    if to_pytorch:
        nn.save(path, model)
        torch_model.load_state_dict(safetensors_torch.load_file(path))
    else:
        safetensors_torch.save_file(torch_model.state_dict(), path, {"format": "pt"})
        assert nn.load(path, model) == {"format": "pt"}
    expected = torch_model.eval()(torch.from_numpy(x))
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert_allclose(model.predict(x), expected.detach().numpy(), atol=1e-5)


def test_tied_weights_load_in_both_directions(tmp_path):
    model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
    torch_model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    for tied in (model, torch_model):
        tied[1].weight = tied[0].weight
    safetensors_torch.save_model(torch_model, path := str(tmp_path / "tied"))
    nn.load(path, model)
    assert_array_equal(model[1].weight.data, torch_model[1].weight.detach().numpy())
    model[0].weight.data = np.eye(2)
    nn.save(path, model, nn.Adam(model.parameters()))
    assert not torch_model.load_state_dict(safetensors_torch.load_file(path), strict=False).missing_keys
    assert_array_equal(torch_model[1].weight.detach().numpy(), np.eye(2))


def test_unsupported_file_error_names_the_fix(tmp_path):
    torch_model, path = torch.nn.Linear(2, 2), tmp_path / "net"
    torch.save(torch_model.state_dict(), path)
    with pytest.raises(ValueError, match=r"safetensors\.torch\.save_model"):
        nn.load(path, nn.Dense(2, 2))
    safetensors_torch.save_file(torch_model.to(torch.float8_e4m3fn).state_dict(), path)
    with pytest.raises(ValueError, match=r"F8_E4M3.*float32"):
        nn.load(path, nn.Dense(2, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bfloat16_weights_load_exactly(tmp_path, dtype):
    torch.manual_seed(0)
    torch_model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    torch_model[0].weight.data[0] = torch.tensor([-3e38, 1e-40, torch.inf])  # beyond float16 at both ends
    torch_model[1].num_batches_tracked += 7
    safetensors_torch.save_model(torch_model, path := str(tmp_path / "net"))
    model = nn.Sequential(nn.Dense(3, 2, dtype=dtype), nn.BatchNorm(2, dtype=dtype))
    nn.load(path, model)
    expected = {name: tensor.double().numpy() for name, tensor in torch_model.state_dict().items()}
    np.testing.assert_equal(model.state_dict(), expected)
    assert model[0].weight.dtype == dtype
