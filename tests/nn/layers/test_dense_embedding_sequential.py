import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tinygrad_nn import GRU, Dense, Embedding, Module, ReLU, Sequential, gradient, jit, relu, softmax, tanh


def test_dense_follows_its_formula(rng):
    layer, x = Dense(3, 2, tanh, dtype=np.float64), rng.normal(size=(5, 3))
    assert layer.weight.shape == (2, 3) and layer.bias.data.tolist() == [0, 0]
    layer.bias.data = [1, -1]
    np.testing.assert_allclose(layer(x).data, np.tanh(x @ layer.weight.data.T + [1, -1]), rtol=1e-12)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 2, 3)])
def test_dense_gradients(shape, check_gradients, rng):
    check_gradients(Dense(3, 2, tanh, dtype=np.float64), rng.normal(size=shape))


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.float64,
        np.uint8,
        np.bool_,
        np.asfortranarray,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype({0: "bool", 1: "Int64", 2: "float64"}),
        sparse.csr_array,
        sparse.csc_matrix,
        sparse.coo_array,
    ],
)
def test_dense_casts_any_table_to_its_own_dtype(convert):
    model, x = Sequential(Dense(3, 2, tanh)), np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]])
    expected, weight = np.tanh(x @ model[0].weight.data.T), model[0].weight
    for out in (model(convert(x)).data, model[0](convert(x)).data, model.predict(convert(x))):
        assert out.dtype == np.float32
        np.testing.assert_allclose(out, expected, atol=1e-6)
    derivatives = gradient(lambda: model(convert(x)).sum(), [weight])[weight]
    np.testing.assert_allclose(derivatives, (1 - expected**2).T @ x, atol=1e-6)


def test_changing_a_sparse_input_afterwards_does_not_change_the_gradient():
    layer, x = Dense(2, 1), sparse.csr_array([[1.0, 2.0]])
    out = layer(x)
    x.data[:] = 0
    out.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("width", "shape", "hint"),
    [
        (4, (5, 3), "Change in_features"),
        (4, (4, 9), r"\.T"),
        (1, (5,), r"reshape\(-1, 1\)"),
        (64, (5, 8, 8), r"Flatten\(\)"),
        (64, (5, 3, 2, 2), r"Flatten\(\) before it, which gives 12"),
    ],
)
def test_a_wrong_width_names_the_layer_both_shapes_and_the_fix(width, shape, hint):
    with pytest.raises(ValueError, match=hint) as error:
        Sequential(relu, Dense(width, 2, relu))(np.ones(shape))
    for part in (f"Dense({width}, 2, relu)", f"(batch, {width})", str(shape)):
        assert part in str(error.value)
    assert "layer 1" in error.value.__notes__[0]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Dense(0, 2), ValueError, "Dense: in_features"),
        (lambda: Dense(2, 2.5), ValueError, "Dense: out_features"),
        (lambda: Dense(2, 2, "relu"), TypeError, "such as relu"),
        (lambda: Dense(2, 2, ReLU), TypeError, r"ReLU\(\.\.\.\)"),
        (lambda: Sequential([Dense(2, 2)]), TypeError, r"Unpack a list with \*"),
        (lambda: Sequential(Dense(2, 2))([[1, 2]], lengths=[1]), TypeError, "recurrent and attention"),
        (lambda: Embedding(5, 2, padding_idx=5), ValueError, "padding_idx must be a row.*got 5"),
        (lambda: Embedding(5, 2, padding_idx=0.5), ValueError, "padding_idx must be a row.*got 0.5"),
    ],
)
def test_invalid_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_embedding_looks_up_rows_and_sums_the_gradients_of_repeats(check_gradients):
    layer, tokens = Embedding(300, 2), np.array([[0, 0], [255, 1]], np.uint8)
    out = layer(tokens)
    out.sum().backward()
    np.testing.assert_array_equal(out.data, layer.weight.data[tokens])
    np.testing.assert_array_equal(layer(tokens * 1.0).data, out.data)
    assert layer.weight.grad[[0, 1, 2, 255], 0].tolist() == [2, 1, 0, 1]
    check_gradients(Embedding(4, 2, dtype=np.float64), np.array([[0, 3, 0]]))


def test_the_padding_row_starts_at_zero_and_gets_no_gradient():
    layer = Embedding(3, 2, padding_idx=-1)
    layer([0, 2, 2]).sum().backward()
    assert layer.weight.data.any(axis=1).tolist() == [True, True, False]
    assert layer.weight.grad[:, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize("token", [5, -1, 1.5, np.nan])
def test_a_token_out_of_range_names_the_layer_and_the_fix(token):
    with pytest.raises(ValueError, match=rf"Embedding\(5, 2\): got token {token}.*0 to 4.*num_embeddings"):
        Embedding(5, 2)([[0, token]])


def test_sequential_indexes_and_slices_without_copying_weights(rng):
    first, second = Dense(3, 4, relu), Dense(4, 2)
    model, x = Sequential(first, second, softmax), rng.normal(size=(5, 3))
    assert len(model) == 3 and list(model) == [first, second, softmax] and model[-2] is second
    assert model[:1].parameters()[0] is first.weight
    np.testing.assert_array_equal(model[1:](model[:1](x)).data, softmax(second(first(x))).data)


def test_further_inputs_go_to_the_first_layer():
    assert Sequential(lambda a, b: a - b, relu)([3, 1], [1, 3]).data.tolist() == [2, 0]


def test_lengths_reach_nested_recurrent_layers(rng):
    class Difference(Module):
        def forward(self, a, b):
            return a - b

    gru, (a, b), lengths = GRU(2, 3, last=True), rng.normal(size=(2, 2, 4, 2)), [4, 2]
    model, expected = Sequential(Difference(), Sequential(gru)), gru(a - b, lengths).data
    np.testing.assert_array_equal(model(a, b, lengths).data, expected)
    np.testing.assert_array_equal(model(a, b, lengths=lengths).data, expected)
    np.testing.assert_array_equal(model.predict(a, b, lengths=lengths), expected)


def test_replacing_a_layer_changes_the_compiled_model_and_its_parameters():
    first, head, x = Dense(2, 3), Dense(3, 4), np.ones((5, 2), np.float32)
    model = Sequential(first, Dense(3, 1))
    function = jit(lambda x: model(x).data, backend="native")
    assert function(x).shape == function(x).shape == (5, 1)
    model[-1] = head
    assert np.allclose(function(x), head(first(x)).data)
    assert model.parameters() == [*first.parameters(), *head.parameters()]
    for index, layer, error in [(2, head, IndexError), (0, Dense, TypeError), (slice(1), head, TypeError)]:
        with pytest.raises(error):
            model[index] = layer
    assert list(model) == [first, head]
