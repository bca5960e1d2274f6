import numpy as np
import pytest

from tinygrad_nn import Embedding, MultiheadAttention, Sequential, Tensor, gradcheck


def attention(rng, **options):
    layer = MultiheadAttention(4, 2, dtype=np.float64, **options)
    for parameter in layer.parameters():  # the biases too, so that a zero output is no accident
        parameter.data = rng.normal(size=parameter.shape)
    return layer


@pytest.mark.parametrize("causal", [False, True])
def test_values_match_plain_loops(causal, rng):
    layer, x = attention(rng, causal=causal), rng.normal(size=(5, 4))
    W, b, out_weight, out_bias = layer.state_dict().values()
    queries, keys, values = np.split(x @ W.T + b, 3, axis=1)
    for step, output in enumerate(layer(x[None]).data[0]):
        seen, heads = slice(step + 1 if causal else None), []
        for head in (slice(0, 2), slice(2, 4)):
            weights = np.exp(keys[seen, head] @ queries[step, head] / np.sqrt(2))
            heads += [*weights @ values[seen, head] / weights.sum()]
        np.testing.assert_allclose(output, out_weight @ heads + out_bias)


def test_gradients(rng):
    layer = attention(rng, causal=True)
    assert gradcheck(lambda x: layer(x, [3, 2, 0]), rng.normal(size=(3, 3, 4)))


def test_padding_changes_nothing_even_if_it_is_nan(rng):
    layer, short = attention(rng), rng.normal(size=(1, 2, 4))
    padded = Tensor(np.concatenate([short, np.full((1, 3, 4), np.nan)], 1), requires_grad=True)
    out = layer(padded, lengths=[2])
    np.testing.assert_allclose(out.data, np.pad(layer(short).data, [(0, 0), (0, 3), (0, 0)]))
    out.sum().backward()
    assert padded.grad[0].any(axis=1).tolist() == [True, True, False, False, False]
    assert all(np.isfinite(parameter.grad).all() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("causal", "limits", "empty"),
    [
        (False, {"lengths": [0]}, [True, True, True]),
        (False, {"mask": np.tri(3, k=-1, dtype=bool)[None]}, [True, False, False]),
        (True, {"mask": [[[False, False, True]]]}, [True, True, False]),
        (False, {"mask": [[[False, False, True]]], "lengths": [2]}, [True, True, True]),
    ],
)
def test_a_fully_masked_query_gives_zeros_and_no_gradient(causal, limits, empty, rng):
    layer, x = attention(rng, causal=causal), Tensor(rng.normal(size=(1, 3, 4)), requires_grad=True)
    out = layer(x, **limits)
    assert (out.data[0] == 0).all(axis=1).tolist() == empty and np.isfinite(out.data).all()
    out[0, empty].sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *layer.parameters()))


def test_padding_of_the_memory_changes_nothing_even_if_it_is_nan(rng):
    layer, x, short = attention(rng), rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 2, 4))
    memory = Tensor(np.concatenate([short, np.full((2, 3, 4), np.nan)], 1), requires_grad=True)
    out, weights = layer(x, memory=memory, memory_lengths=[2, 0], return_weights=True)
    np.testing.assert_allclose(out.data[0], layer(x, memory=short).data[0])
    assert not out.data[1].any() and not weights.data[1].any() and not weights.data[..., 2:].any()
    out.sum().backward()
    assert memory.grad.any(axis=2).sum(axis=1).tolist() == [2, 0]
    assert all(np.isfinite(parameter.grad).all() for parameter in layer.parameters())


@pytest.mark.parametrize("input_count", [2, 3])
def test_positional_keys_and_values_name_the_remedy(input_count):
    with pytest.raises(TypeError, match=r"attention\(x\).*attention\(x, memory=memory\)"):
        MultiheadAttention(4, 2)(*[np.ones((2, 3, 4))] * input_count)


def test_a_causal_layer_rejects_memory():
    with pytest.raises(ValueError, match="causal=True is for self-attention"):
        MultiheadAttention(4, 2, causal=True)(np.ones((2, 3, 4)), memory=np.ones((2, 3, 4)))


def test_dropout_acts_in_training_only(rng):
    layer, x = MultiheadAttention(4, 2, dropout=0.5, rng=1), rng.normal(size=(3, 5, 4))
    assert (layer(x).data != layer(x).data).any()
    np.testing.assert_array_equal(layer.predict(x), MultiheadAttention(4, 2, rng=1)(x).data)


def test_sequential_forwards_lengths():
    model = Sequential(Embedding(9, 4), MultiheadAttention(4, 2))
    np.testing.assert_allclose(model.predict([[3, 5, 0]], [2])[:, :2], model.predict([[3, 5]]), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "limits", "hint"),
    [
        ((3, 4), {}, "Embedding"),
        ((2, 3, 5), {}, "Change embed_dim"),
        ((2, 3, 4), {"lengths": [3]}, "one length for each sequence"),
        ((2, 3, 4), {"lengths": [3, 4]}, "length 4.*from 0 to 3"),
        ((3, 3, 4), {"mask": np.ones((3, 3), bool)}, r"mask\[None\].*mask\[:, None\]"),
        ((2, 3, 4), {"mask": np.ones((2, 3, 1), bool)}, r"\(2, 3, 3\), got \(2, 3, 1\)"),
        ((2, 3, 4), {"mask": np.zeros((2, 3, 3))}, "boolean mask"),
        ((2, 3, 4), {"memory": np.ones((1, 5, 4))}, r"memory must have shape \(2, time ≥ 1, 4\)"),
        ((2, 3, 4), {"memory": np.ones((2, 5, 4)), "memory_lengths": [5, 6]}, "length 6.*from 0 to 5"),
        ((2, 3, 4), {"memory": np.ones((2, 5, 4)), "mask": np.ones((2, 3, 3), bool)}, r"\(2, 3, 5\)"),
        ((2, 3, 4), {"memory_lengths": [1, 2]}, "requires memory"),
    ],
)
def test_invalid_input_names_the_layer_and_the_fix(shape, limits, hint):
    with pytest.raises((ValueError, TypeError), match=rf"MultiheadAttention\(4, 2\).*{hint}"):
        MultiheadAttention(4, 2)(np.ones(shape), **limits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((6, 4), "num_heads=4 and embed_dim=6"), ((6, 0), "num_heads"), ((6, 2, 0.1), "dropout=")],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MultiheadAttention(*arguments)
