"""Forward hooks run at every call, and no copy or file loses one silently."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dense, Module, Sequential, Tensor, jit, train, vmap

X = np.random.default_rng(0).normal(size=(12, 3))
LABELS = np.arange(12) % 2


def make_model():
    block = Sequential(Dense(3, 4, nn.tanh, dtype=float, rng=0))
    return Sequential(block, Dense(4, 2, dtype=float, rng=1))


def compute_hidden(model, x=X):
    return np.tanh(x @ model[0][0].weight.data.T + model[0][0].bias.data)


def compute_output(model, hidden_scale=1):
    return hidden_scale * compute_hidden(model) @ model[1].weight.data.T + model[1].bias.data


def double_output(module, args, output):
    return 2 * output


def record_outputs(layer):
    outputs = []
    return outputs, layer.register_forward_hook(lambda module, args, output: outputs.append(output))


def test_order_arguments_and_removal_match_pytorch():
    torch = pytest.importorskip("torch")

    def run_scenario(base):
        class Shift(base):
            def forward(self, x, shift=0):
                return x + shift

        layer, calls = Shift(), []
        first = layer.register_forward_hook(lambda module, args, output: 2 * output)
        layer.register_forward_hook(lambda module, args, output: output + 10, prepend=True)
        layer.register_forward_hook(
            lambda *call: calls.append((call[0] is layer, *call[1:])), with_kwargs=True
        )
        once = layer.register_forward_hook(lambda *call: once.remove())
        results = [layer(1, shift=2)]
        with layer.register_forward_hook(lambda module, args, output: 0):
            results.append(layer(1))
        first.remove()
        first.remove()
        return results, layer(1), layer.forward(1), calls

    assert run_scenario(Module) == run_scenario(torch.nn.Module)


def test_hook_must_be_callable():
    with pytest.raises(TypeError, match="register_forward_hook"):
        Dense(1, 1).register_forward_hook(None)


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_jit_runs_a_recording_hook_at_every_call_and_compiles_after_its_removal(is_compiled_first):
    model = make_model()
    function = jit(lambda x: model(x).data)
    for _ in range(2000 * is_compiled_first):
        function(X)
    assert (function.backend == "native") == is_compiled_first
    outputs, handle = record_outputs(model[0][0])
    for step in range(30):
        function(X + step)
    assert np.allclose([x.data for x in outputs], [compute_hidden(model, X + step) for step in range(30)])
    handle.remove()
    for _ in range(1 if is_compiled_first else 3000):
        result = function(X)
    assert function.backend == "native" and len(outputs) == 30
    assert np.allclose(result, compute_output(model))


def test_hook_that_replaces_the_output_compiles_and_is_guarded():
    model, settings = make_model(), {"scale": 2}
    function = jit(lambda x: model(x).data, backend="native")

    def check_scale(scale):
        for _ in range(3):
            assert np.allclose(function(X), compute_output(model, scale))
        assert function.backend == "native"

    check_scale(1)
    with model[0][0].register_forward_hook(lambda module, args, output: settings["scale"] * output):
        check_scale(2)
        settings["scale"] = 3
        check_scale(3)
    with model[0][0].register_forward_hook(double_output):
        check_scale(2)
    check_scale(1)


def test_temporary_hook_inside_jit():
    model = make_model()

    @partial(jit, backend="native")
    def get_hidden(x):
        outputs, handle = record_outputs(model[0][0])
        model(x)
        handle.remove()
        return outputs[0].data

    for step in range(4):
        assert np.allclose(get_hidden(X + step), compute_hidden(model, X + step))
    assert get_hidden.backend == "native"


def test_train_runs_a_hook_for_every_step_and_validation():
    model, loss = make_model(), nn.CrossEntropy(from_logits=True)
    optimizer = nn.SGD(model.parameters())

    def run(**options):
        return train(
            model, loss, (X, LABELS), optimizer, epochs=400, validation=(X[:5], LABELS[:5]), **options
        )

    assert run().backend == run().backend == "native"
    outputs, handle = record_outputs(model[0][0])
    assert run().backend == "numpy"
    assert [len(output) for output in outputs] == [12, 5] * 400
    handle.remove()
    assert run().backend == "native" and len(outputs) == 800


def test_hook_changes_the_training_of_a_model_whose_architecture_has_compiled():
    def get_losses(model, backend):
        return train(
            model, nn.MSELoss(), (X, X[:, :2]), nn.SGD(model.parameters()), epochs=20, backend=backend
        ).loss

    get_losses(make_model(), "native")
    hooked, (block, head) = make_model(), make_model()
    hooked[0][0].register_forward_hook(double_output)
    expected = get_losses(Sequential(block, lambda x: 2 * x, head), "numpy")
    assert np.allclose(get_losses(hooked, "native"), expected)


def test_hook_that_a_callback_registers_runs_from_the_next_epoch():
    model, recordings = make_model(), []

    def register_once(history):
        if len(history.epoch_loss) == 500:
            recordings.append(record_outputs(model[1])[0])

    train(
        model, nn.MSELoss(), (X, X[:, :2]), nn.SGD(model.parameters()), epochs=520, callbacks=[register_once]
    )
    assert len(recordings[0]) == 20


@pytest.mark.parametrize(("row_count", "call_count"), [(12, 2000), (100_000, 2)])
def test_predict_shows_a_hook_each_sample_once(row_count, call_count):
    model, x = make_model(), np.resize(X, (row_count, 3))
    for _ in range(call_count):
        model.predict(x)
    outputs, _ = record_outputs(model[0][0])
    model.predict(x)
    assert np.allclose(np.concatenate([output.data for output in outputs]), compute_hidden(model, x))


def test_hook_that_updates_a_tensor_runs_in_compiled_code():
    model, sample_count = make_model(), Tensor(0)

    def count_samples(module, args, output):
        sample_count.data += len(output)

    model[1].register_forward_hook(count_samples)
    history = train(model, nn.MSELoss(), (X, X[:, :2]), nn.SGD(model.parameters()), epochs=500)
    assert history.backend == "native" and sample_count.item() == 500 * len(X)
    model.predict(np.zeros((100_001, 3)))
    assert sample_count.item() == 500 * len(X) + 100_001


def test_vmap_runs_hooks():
    model = make_model()
    mapped = vmap(model)
    with nn.no_grad():
        for _ in range(300):
            mapped(X)
        with model[0][0].register_forward_hook(double_output):
            assert np.allclose(np.asarray(mapped(X)), compute_output(model, 2))
        outputs, _ = record_outputs(model[0][0])
        mapped(X)
    assert np.allclose([output.data for output in outputs], compute_hidden(model))


def test_hook_runs_at_every_step_of_a_scan():
    model = make_model()
    outputs, _ = record_outputs(model[0][0])
    nn.scan(lambda total, row: (total + model(row), None), np.zeros(2), X)
    assert np.allclose([output.data for output in outputs], compute_hidden(model))


def test_estimator_runs_the_hook_of_its_activation():
    estimators = pytest.importorskip("tinygrad_nn.sklearn")
    activation = nn.Tanh()
    outputs, _ = record_outputs(activation)
    mlp = estimators.MLPRegressor(hidden_layer_sizes=(4,), activation=activation, random_state=0)
    for _ in range(300):
        mlp.partial_fit(X, X[:, 0])
    mlp.predict(X[:5])
    assert [len(output) for output in outputs] == [12] * 300 + [5]


def test_loss_uses_the_probabilities_that_a_hook_returns():
    model = Sequential(Dense(3, 2, dtype=float), nn.Softmax())
    outputs, _ = record_outputs(model[1])
    nn.CrossEntropy()(model(X), LABELS).backward()
    probabilities = outputs[0].data
    assert np.allclose(outputs[0].grad, -np.eye(2)[LABELS] / probabilities / len(X))
    model[1].register_forward_hook(lambda module, args, output: output / 2 + 0.25)
    expected = -np.log(probabilities[np.arange(12), LABELS] / 2 + 0.25).mean()
    assert nn.CrossEntropy()(model(X), LABELS).item() == pytest.approx(expected)


def test_hooks_in_a_model_of_padded_sequences():
    model = Sequential(nn.MultiheadAttention(4, 2), nn.GRU(4, 2, last=True))
    x, lengths, means = X.reshape(3, 3, 4), [3, 1, 2], []
    expected = model[1](2 * model[0](x, lengths), lengths).data
    projections, _ = record_outputs(model[0].out_proj)
    model[0].register_forward_hook(lambda module, args, output: means.append(output.data.mean()))
    model[0].register_forward_hook(lambda module, args, output: means.append(output.mean(1).mean().item()))
    model[0].register_forward_hook(double_output)
    assert np.allclose(model(x, lengths=lengths).data, expected)
    assert len(projections) == 1 and means[0] == pytest.approx(means[1])
    model[0].register_forward_hook(lambda module, args, output: output - output.mean())
    with pytest.raises(ValueError, match="padding would change the result"):
        model(x, lengths=lengths)


def test_unroll_runs_the_hooks_of_a_recurrent_layer():
    layer, x = nn.GRU(4, 2), X.reshape(3, 3, 4)
    expected_outputs, expected_state = layer.unroll(x)
    layer.register_forward_hook(double_output)
    outputs, state = layer.unroll(x)
    assert np.allclose(outputs.data, 2 * expected_outputs.data) and np.allclose(
        state.data, expected_state.data
    )


def test_what_a_hook_references_is_not_a_member():
    model, other = make_model(), Dense(4, 4)
    expected = list(model.state_dict()), model.parameters(), repr(model)
    model[0][0].register_forward_hook(lambda module, args, output: other(output) + model[1].bias.sum())
    assert (list(model.state_dict()), model.parameters(), repr(model)) == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copies_keep_their_own_hooks(duplicate):
    model = make_model()
    handle = model[0][0].register_forward_hook(double_output)
    model_copy, handle_copy = duplicate((model, handle))
    handle.remove()
    assert np.allclose(model_copy.predict(X), compute_output(model, 2))
    handle_copy.remove()
    assert np.allclose(model_copy.predict(X), compute_output(model))


class Adapted(Module):
    def __init__(self, use_closure):
        self.layer, self.scale = Dense(3, 2), Tensor(2.0, requires_grad=True)
        self.layer.register_forward_hook((lambda *call: self.rescale(*call)) if use_closure else self.rescale)

    def rescale(self, module, args, output):
        return self.scale * output

    def forward(self, x):
        return self.layer(x)


def test_deep_copy_never_uses_the_parameters_of_the_original():
    model = Adapted(use_closure=False)
    expected, duplicate = model.predict(X), copy.deepcopy(model)
    model.scale.data = 5.0
    assert np.allclose(duplicate.predict(X), expected)
    with pytest.raises(TypeError, match="Remove that forward hook"):
        copy.deepcopy(Adapted(use_closure=True))


def test_load_model_rejects_a_file_that_was_saved_with_a_hook(tmp_path):
    model, restored, path = make_model(), make_model(), tmp_path / "model.safetensors"
    model[1].bias.data += 1
    with model[0][0].register_forward_hook(double_output):
        nn.save(path, model)
    with pytest.raises(ValueError, match="a forward hook on Dense"):
        nn.load_model(path)
    nn.load(path, restored)
    assert np.allclose(restored.predict(X), compute_output(model))
    nn.save(path, model)
    assert np.allclose(nn.load_model(path).predict(X), compute_output(model))


def test_export_includes_a_hook(tmp_path):
    reference = pytest.importorskip("onnx.reference")
    model, path = make_model(), str(tmp_path / "model.onnx")
    model[0][0].register_forward_hook(double_output)
    record_outputs(model[1])
    nn.export_onnx(model, X[:2], path)
    assert np.allclose(
        reference.ReferenceEvaluator(path).run(None, {"input": X})[0], compute_output(model, 2)
    )
