import pickle
from pathlib import Path

import numpy as np
import pytest

from tinygrad_nn import (
    AvgPool1d,
    AvgPool2d,
    Conv1d,
    Conv2d,
    ConvTranspose2d,
    Flatten,
    MaxPool1d,
    MaxPool2d,
    Tensor,
    relu,
)


def apply_sliding_window(x, kernel, stride, padding, fill, summarise):
    """`summarise` of each patch, by plain loops."""
    x = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]], constant_values=fill)
    row_starts, column_starts = (range(0, x.shape[2 + k] - kernel[k] + 1, stride[k]) for k in (0, 1))
    rows = [
        [summarise(x[:, :, i : i + kernel[0], j : j + kernel[1]]) for j in column_starts] for i in row_starts
    ]
    return np.transpose(rows, (2, 3, 0, 1))


GEOMETRIES = [((2, 2), (2, 2), (0, 0)), ((3, 2), (1, 2), (1, 1)), ((1, 3), (3, 1), (0, 1))]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_values_match_plain_loops(geometry, rng):
    x, conv = rng.normal(size=(2, 3, 5, 6)), Conv2d(3, 4, *geometry, activation=relu, dtype=np.float64)
    conv.bias.data = rng.normal(size=4)
    products = apply_sliding_window(
        x, *geometry, 0, lambda p: np.einsum("ncij,ocij", p, conv.weight.data) + conv.bias.data
    )
    np.testing.assert_allclose(conv(x).data, np.maximum(products, 0), atol=1e-12)
    largest = apply_sliding_window(x, *geometry, -np.inf, lambda p: p.max((2, 3)))
    np.testing.assert_array_equal(MaxPool2d(*geometry)(x).data, largest)
    means = apply_sliding_window(x, *geometry, 0, lambda p: p.mean((2, 3)))
    np.testing.assert_allclose(AvgPool2d(*geometry)(x).data, means, atol=1e-12)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("build", [lambda *a: Conv2d(2, 2, *a, dtype=np.float64), MaxPool2d, AvgPool2d])
def test_gradients(build, geometry, check_gradients, rng):
    check_gradients(build(*geometry), rng.normal(size=(1, 2, 4, 3)))


def test_dilation_leaves_gaps_in_the_kernel(check_gradients, rng):
    x, conv = rng.normal(size=(2, 1, 9)), Conv1d(1, 1, 2, dilation=3, dtype=np.float64)
    pairs = np.stack([x[..., :-3], x[..., 3:]], -1)
    np.testing.assert_allclose(conv(x).data, pairs @ conv.weight.data.ravel())
    np.testing.assert_allclose(MaxPool1d(2, 1, dilation=3)(x).data, pairs.max(-1))
    np.testing.assert_allclose(AvgPool1d(2, 1, dilation=3)(x).data, pairs.mean(-1))
    for layer in (conv, MaxPool1d(2, dilation=3), AvgPool1d(3, 2, 1, dilation=2)):
        check_gradients(layer, x)


def test_a_pickle_from_version_0_1_0_gives_the_same_output():
    """The file has a convolution, both pools, both recurrent layers and a Dropout that has drawn once."""
    model = pickle.loads((Path(__file__).parent / "layers-0.1.0.pickle").read_bytes())
    output = model(np.sin(np.arange(40.0)).reshape(2, 1, 5, 4))
    np.testing.assert_allclose(output.data, [[0.4826059, 0.07847536], [0.4901572, 0.09503631]], atol=1e-6)
    assert model[0].describe() == "Conv2d(1, 2, (3, 2), stride=(1, 2), padding=1)"


def test_the_first_of_a_tie_gets_the_gradient():
    x = Tensor([[[[0, 1], [1, 1]]]], requires_grad=True)
    MaxPool2d(2)(x).sum().backward()
    assert x.grad.ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("position", range(4))
def test_max_pooling_propagates_nan(position):
    x = np.where(np.arange(4) == position, np.nan, 1).reshape(1, 1, 2, 2)
    assert np.isnan(MaxPool2d(2)(x).item())


def test_uint8_input_does_not_overflow():
    x = np.full((1, 1, 2, 2), 255, np.uint8)
    assert AvgPool2d(2)(x).item() == MaxPool2d(2, 3, 1)(x).item() == 255
    assert Conv2d(1, 1, 2, init=lambda shape, rng: np.ones(shape))(x).item() == 1020


@pytest.mark.parametrize("kernel", [1, 2, (3, 4)])
def test_same_padding_keeps_the_size(kernel):
    assert Conv2d(1, 2, kernel, padding="same")(np.ones((1, 1, 5, 6))).shape == (1, 2, 5, 6)


@pytest.mark.parametrize(
    ("layer", "shape", "hint"),
    [
        (Conv2d(3, 4, 3), (2, 8, 8, 3), r"channels are last.*transpose\(0, 3, 1, 2\)"),
        (Conv2d(3, 4, 3), (2, 1, 8, 8), "Change in_channels"),
        (Conv2d(1, 4, 3), (2, 8, 8), r"x\[:, None\]"),
        (Conv2d(1, 4, 3), (2, 64), "reshape"),
        (Conv2d(1, 4, (3, 7), padding=1), (2, 1, 4, 4), "larger than the image.*smaller kernel"),
        (MaxPool2d(5), (2, 1, 4, 8), "larger than the image.*smaller kernel"),
        (AvgPool2d(2), (2, 8, 8, 1), r"larger than the image.*\(batch, channels, height, width\)"),
        (Conv1d(3, 4, 3), (2, 8, 3), r"channels are last.*transpose\(0, 2, 1\)"),
        (Conv1d(1, 4, 3), (2, 8), r"\(batch, channels, length\).*x\[:, None\]"),
        (Conv1d(1, 4, 3, dilation=4), (2, 1, 8), "dilation=4.*larger than the signal"),
        (ConvTranspose2d(1, 4, 3), (2, 8, 8), r"x\[:, None\]"),
        (ConvTranspose2d(1, 4, 2, padding=2), (2, 1, 3, 8), "empty. Use less padding"),
        (MaxPool1d(2), (2, 1, 4, 4), "reshape"),
        (Flatten(), (5,), r"x\[None\]"),
        (Flatten(2, 1), (5, 1, 1), "start_dim"),
    ],
)
def test_a_wrong_image_shape_names_the_layer_and_the_fix(layer, shape, hint):
    with pytest.raises(ValueError, match=hint) as error:
        layer(np.ones(shape))
    assert str(error.value).startswith(layer.describe()) and str(shape) in str(error.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Conv2d(1, 1, (3, 0)), "Conv2d: kernel_size"),
        (lambda: Conv2d(1, 1, (3, 3, 3)), "Conv2d: kernel_size"),
        (lambda: Conv2d(1, 1, 3, stride=0), "Conv2d: stride"),
        (lambda: Conv2d(1, 1, 3, padding=-1), "Conv2d: padding"),
        (lambda: Conv1d(1, 1, (3, 3)), "Conv1d: kernel_size"),
        (lambda: MaxPool1d(3, dilation=0), "MaxPool1d: dilation"),
        (lambda: Conv2d(1, 1, 3, 2, "same"), "requires stride 1"),
        (lambda: Conv2d(4, 3, 3, groups=2), "groups must divide"),
        (lambda: ConvTranspose2d(1, 1, 3, padding="same"), "padding must be an integer"),
        (lambda: ConvTranspose2d(1, 1, 3, 2, 0, (1, 2)), "output_padding must be smaller"),
        (lambda: MaxPool2d(2, padding=2), "at most half the kernel"),
        (lambda: Conv2d(1, 1, 3, activation="relu"), "such as relu"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
