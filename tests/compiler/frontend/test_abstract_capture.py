"""The reference for a cached graph is the monitored capture, which runs the user's own objects."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn.compiler import select_rows
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.codegen.target import get_host_target
from tinygrad_nn.compiler.frontend.abstract_capture import capture_abstractly
from tinygrad_nn.compiler.frontend.capture import Capture
from tinygrad_nn.compiler.plan import compile_trace
from tinygrad_nn.introspection.structure import get_structure
from tinygrad_nn.nn.losses import Loss
from tinygrad_nn.training.objective import Objective

from .profiling import profile_calls

WINDOW = {"kernel_size": 3, "stride": 3, "padding": 1, "dilation": 2}
CONV = WINDOW | {"in_channels": 4, "out_channels": 4, "groups": 2, "activation": nn.relu}
RECURRENT = {"input_size": 3, "hidden_size": 3, "num_layers": 2, "dropout": 0.5, "nonlinearity": "relu"}
# By argument name, a value that differs from the default and from those in `LAYERS`. A flag is negated.
MUTATIONS = (
    CONV
    | RECURRENT
    | {"in_features": 3, "out_features": 3, "dtype": np.float64, "eps": 0.1, "momentum": 0.5, "p": 0.25}
    | {"num_features": 4, "num_channels": 4, "num_groups": 2, "normalized_shape": (2, 2), "axis": 1}
    | {"num_embeddings": 3, "embedding_dim": 3, "padding_idx": 0, "embed_dim": 4, "num_heads": 2}
    | {"start_dim": 2, "end_dim": 2, "negative_slope": 0.5, "output_padding": 1, "size": 5}
    | {"scale_factor": 3, "mode": "linear", "align_corners": True, "delta": 0.5, "reduction": "sum"}
    | {"class_weight": [1.0, 2.0], "label_smoothing": 0.25, "betas": (0.5, 0.75), "weight_decay": 0.25}
    | {"clip_norm": 0.5}
)
# These set the values of tensors, or in the case of `batch_first` have one valid value.
VALUE_ARGUMENTS = {"self", "params", "lr", "init", "rng", "batch_first"}
SIGNAL, IMAGE, SEQUENCE = (4, 2, 6), (4, 2, 6, 6), (4, 2, 2)
CHANNELS = {"in_channels": 2, "out_channels": 2, "kernel_size": 2}
RECURRENT_SIZES = {"input_size": 2, "hidden_size": 2}
LAYERS = {
    nn.Dense: ({"in_features": 2, "out_features": 2}, (4, 2)),
    nn.Dropout: ({}, (4, 2)),
    nn.Flatten: ({}, IMAGE),
    nn.LeakyReLU: ({}, (4, 2)),
    nn.Softmax: ({}, SIGNAL),
    nn.Embedding: ({"num_embeddings": 2, "embedding_dim": 2}, (4, 2)),
    nn.BatchNorm: ({"num_features": 2}, SIGNAL),
    nn.GroupNorm: ({"num_groups": 1, "num_channels": 2}, SIGNAL),
    nn.LayerNorm: ({"normalized_shape": 2}, SEQUENCE),
    nn.RMSNorm: ({"normalized_shape": 2}, SEQUENCE),
    nn.MultiheadAttention: ({"embed_dim": 2, "num_heads": 1}, SEQUENCE),
    nn.Upsample: ({"scale_factor": 2}, SIGNAL),
    **dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], (RECURRENT_SIZES, SEQUENCE)),
    **dict.fromkeys([nn.Conv1d, nn.ConvTranspose1d], (CHANNELS, SIGNAL)),
    **dict.fromkeys([nn.Conv2d, nn.ConvTranspose2d], (CHANNELS, IMAGE)),
    **dict.fromkeys([nn.MaxPool1d, nn.AvgPool1d], ({"kernel_size": 2}, SIGNAL)),
    **dict.fromkeys([nn.MaxPool2d, nn.AvgPool2d], ({"kernel_size": 2}, IMAGE)),
}
# The settings without which a mutation is invalid.
PREREQUISITES = {
    "nesterov": {"momentum": 0.9},
    "output_padding": {"stride": 2},
    "align_corners": {"mode": "linear"},
    "size": {"size": 4, "scale_factor": None},
}
RECURRENT_PREREQUISITES = {"dropout": {"num_layers": 2}}


def list_public_classes(base):
    classes = [getattr(nn, name) for name in nn.__all__]
    return [cls for cls in classes if isinstance(cls, type) and issubclass(cls, base) and cls is not base]


def list_arguments(cls):
    """The default of each named argument of the constructor, including those that `RNN` passes on."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    arguments = (list_arguments(nn.GRU) if cls is nn.RNN else {}) | named
    return {name: default for name, default in arguments.items() if name not in VALUE_ARGUMENTS}


def iter_mutations(cls, required):
    """(name, original arguments, mutated arguments) for each argument of the constructor."""
    prerequisites = PREREQUISITES | (RECURRENT_PREREQUISITES if "hidden_size" in required else {})
    for name, default in list_arguments(cls).items():
        original = required | prerequisites.get(name, {})
        yield name, original, original | {name: not default if type(default) is bool else MUTATIONS[name]}


def make_model(seed=0):
    return nn.Sequential(
        nn.Dense(2, 2, nn.tanh, rng=seed), nn.Dropout(rng=seed), nn.Dense(2, 2, rng=seed + 1)
    )


def make_step(model=None, loss=None, make_optimizer=nn.SGD):
    model = make_model() if model is None else model
    return Objective(model, loss or nn.MSELoss(), make_optimizer(model.parameters())).step


def make_data(row_count=4):
    x, y = np.random.default_rng(0).uniform(size=(2, row_count, 2)).astype(np.float32)
    return x, y / y.sum(axis=1, keepdims=True)


def get_batch(tables):
    return [select_rows(table, slice(None)) for table in tables]


def describe_graph(graph):
    trace = graph.trace
    return {
        "ops": trace.ops,
        "results": (trace.outputs, trace.updates),
        "tensors": list(map(id, trace.tensors)),
        "constants": [constant.tobytes() for constant in trace.constants],
        "grads_after": {id(tensor): state for tensor, state in graph.grads_after.items()},
        "replaced_by": {id(tensor): id(by) for tensor, by in graph.replaced_by.items()},
    }


def assert_graph_is_correct(step, tables):
    graph = capture_abstractly(step, get_batch(tables))
    capture = Capture(step, get_batch(tables), {})
    capture.run_eagerly()
    assert describe_graph(graph) == describe_graph(capture.trace_call())


def test_the_mutations_cover_every_layer_with_settings():
    assert {cls for cls in list_public_classes(nn.Module) if list_arguments(cls)} == set(LAYERS)


@pytest.mark.parametrize("cls", LAYERS, ids=lambda cls: cls.__name__)
def test_every_layer_argument_changes_the_key(cls):
    for name, original, mutated in iter_mutations(cls, LAYERS[cls][0]):
        key = get_structure(cls(**original)).key
        assert key == get_structure(cls(**original)).key
        assert key != get_structure(cls(**mutated)).key, name


@pytest.mark.parametrize("cls", LAYERS, ids=lambda cls: cls.__name__)
def test_a_layer_has_the_graph_of_its_monitored_capture(cls):
    arguments, shape = LAYERS[cls]
    x = np.ones(shape, int if cls is nn.Embedding else np.float32)
    # The `Dense` layer gives the model a parameter, and makes the gradient flow through `cls`.
    layers = [*([] if cls is nn.Embedding else [nn.Dense(shape[-1], shape[-1])]), cls(**arguments)]
    model = nn.Sequential(*layers)
    assert_graph_is_correct(make_step(model), (x, np.ones_like(model.predict(x))))


@pytest.mark.parametrize("cls", list_public_classes(Loss), ids=lambda cls: cls.__name__)
def test_every_loss_argument_gives_its_own_graph(cls):
    x, y = make_data()
    for name, original, mutated in iter_mutations(cls, {}):
        steps = [
            make_step(
                nn.Sequential(nn.Dense(2, 2), nn.softmax if not options.get("from_logits") else nn.tanh),
                cls(**options),
            )
            for options in (original, mutated)
        ]
        assert capture_abstractly(steps[0], get_batch((x, y)))
        if name == "class_weight":  # an array is data, which the cache must not hold
            assert capture_abstractly(steps[1], get_batch((x, y))) is None
        else:
            assert_graph_is_correct(steps[1], (x, y))


@pytest.mark.parametrize("cls", list_public_classes(nn.Optimizer), ids=lambda cls: cls.__name__)
def test_every_optimizer_argument_gives_its_own_graph(cls):
    for _, original, mutated in iter_mutations(cls, {}):
        assert capture_abstractly(
            make_step(nn.Dense(2, 2), None, partial(cls, **original)), get_batch(make_data())
        )
        assert_graph_is_correct(make_step(nn.Dense(2, 2), None, partial(cls, **mutated)), make_data())


STATE_MUTATIONS = {
    "mode": lambda model: model.eval(),
    "frozen layer": lambda model: model[0].freeze(),
    "frozen parameter": lambda model: setattr(model[2].bias, "requires_grad", False),
    "shared layer": lambda model: model.layers.__setitem__(2, model[0]),
    "shared parameter": lambda model: setattr(model[2], "weight", model[0].weight),
    "layer order": lambda model: model.layers.append(model.layers.pop(1)),
    "activation": lambda model: setattr(model[0], "activation", partial(nn.leaky_relu, negative_slope=0.5)),
    "dropout rate": lambda model: setattr(model[1], "p", 0.25),
    "patched instance": lambda model: setattr(model[1], "forward", nn.relu),
    "borrowed method": lambda model: setattr(model[1], "forward", model[0].forward),
}


@pytest.mark.parametrize("mutate", STATE_MUTATIONS.values(), ids=STATE_MUTATIONS)
def test_a_mutated_model_fails_its_guard_and_gets_its_own_graph(mutate):
    model = make_model()
    graph = capture_abstractly(make_step(model), get_batch(make_data()))
    assert graph.guard.compile()()
    mutate(model)
    assert not graph.guard.compile()() or any(t.requires_grad != flag for t, flag in graph.requires_grad)
    assert_graph_is_correct(make_step(model), make_data())


def test_the_input_types_and_parameter_groups_select_the_graph():
    def make_optimizer(params):
        return nn.SGD([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.5}])

    x, y = make_data()
    for tables in [(x, y), (x[:3], y[:3]), (x.astype(float), y), (x, y, x[:, 0])]:
        assert_graph_is_correct(make_step(), tables)
    assert_graph_is_correct(make_step(make_optimizer=make_optimizer), (x, y))


class DoubledDense(nn.Dense):
    def forward(self, x):
        return 2 * super().forward(x)


USER_CODE_MUTATIONS = {
    "hook": lambda model, patch: model[0].register_forward_hook(lambda module, args, output: 2 * output),
    "subclass": lambda model, patch: setattr(model[0], "__class__", DoubledDense),
    "instance": lambda model, patch: setattr(model[1], "forward", lambda x: 2 * x),
    "activation": lambda model, patch: setattr(model[0], "activation", lambda x: 2 * x),
    "layer class": lambda model, patch: patch.setattr(nn.Dropout, "forward", lambda self, x: 2 * x),
    "loss class": lambda model, patch: patch.setattr(nn.MSELoss, "terms", lambda self, x, y: (x * y, None)),
    "array": lambda model, patch: setattr(model[1], "p", np.array(0.25)),
    "new attribute": lambda model, patch: setattr(model, "notes", "private text"),
}


@pytest.mark.parametrize("mutate", USER_CODE_MUTATIONS.values(), ids=USER_CODE_MUTATIONS)
def test_user_code_and_data_fail_the_guard_and_bypass_the_cache(mutate, monkeypatch):
    step = make_step(model := make_model())
    graph = capture_abstractly(step, get_batch(make_data()))
    mutate(model, monkeypatch)
    assert not graph.guard.compile()()
    assert capture_abstractly(step, get_batch(make_data())) is None


def test_a_class_that_borrows_a_library_method_gets_its_own_graph(monkeypatch):
    expected = capture_abstractly(make_step(loss=nn.MAELoss()), get_batch(make_data()))
    assert capture_abstractly(make_step(), get_batch(make_data())).trace.ops != expected.trace.ops
    monkeypatch.setattr(nn.MSELoss, "terms", nn.MAELoss.terms)
    assert capture_abstractly(make_step(), get_batch(make_data())).trace.ops == expected.trace.ops


def test_pickling_and_reseeding_keep_the_guard():
    step = make_step()
    step.__self__.optimizer.seed = 0
    check_guard = capture_abstractly(step, get_batch(make_data())).guard.compile()
    pickle.dumps(step.__self__.model)
    step.__self__.optimizer.seed = 1
    assert check_guard()


def test_the_target_selects_the_plan():
    trace, host = (
        capture_abstractly(make_step(nn.Dense(2, 2)), get_batch(make_data())).trace,
        get_host_target(),
    )
    plan = compile_trace(trace)
    assert compile_trace(trace).command_buffer is plan.command_buffer
    with override_settings(target=host._replace(core_count=host.core_count + 1)):
        assert compile_trace(trace).command_buffer is not plan.command_buffer


def train_model(seed, lr=0.1):
    model = make_model(seed)
    optimizer = nn.Adam(model.parameters(), lr)
    history = nn.train(model, nn.MSELoss(), make_data(24), optimizer, epochs=100, batch_size=8, rng=seed)
    assert history.backend == "native"
    return history.loss, [parameter.numpy().tobytes() for parameter in model.parameters()]


def count_forward_calls(function):
    calls = []
    with profile_calls(lambda frame: frame.f_code is nn.Dense.forward.__code__ and calls.append(1)):
        result = function()
    return len(calls), result


def test_one_seed_gives_one_result_on_a_miss_and_on_a_hit():
    def evict_graphs():
        step = make_step(nn.Dense(2, 2, bias=False))
        for row_count in range(100, 133):
            assert capture_abstractly(step, get_batch(make_data(row_count)))

    evict_graphs()
    miss_count, expected = count_forward_calls(partial(train_model, 0))
    assert count_forward_calls(partial(train_model, 1, lr=0.01))[0] == 0 < miss_count
    assert count_forward_calls(partial(train_model, 0)) == (0, expected)
    with override_settings(thread_count=3):
        assert train_model(0) == expected
    evict_graphs()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train_model, [0, 0, 0])) == [expected] * 3
    evict_graphs()
    assert count_forward_calls(partial(train_model, 0)) == (miss_count, expected)


def test_the_cache_keeps_no_model_or_data_alive():
    model, (x, y) = nn.Sequential(nn.Dense(2, 5), nn.Dense(5, 2)), make_data()
    step = make_step(model)
    assert capture_abstractly(step, get_batch((x, y)))
    items = [model, *model.parameters(), model[0].weight.read(), step.__self__.optimizer, y]
    references = list(map(weakref.ref, items))
    del model, step, items, x, y
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_every_new_model_reports_parameters_that_its_optimizer_lacks():
    for _ in range(2):
        model = make_model()
        with pytest.warns(UserWarning, match="that the optimiser lacks"):
            nn.train(model, nn.MSELoss(), make_data(), nn.SGD(model[0].parameters()), backend="native")


@pytest.mark.parametrize("layer", [nn.Dense(2, 2), nn.GRU(2, 2)], ids=["Dense", "GRU"])
def test_a_weight_of_the_wrong_shape_is_not_compiled(layer):
    for name, parameter in layer.named_parameters():
        mutated = copy.deepcopy(layer)
        shape = (*parameter.shape[:-1], 2 * parameter.shape[-1])
        setattr(mutated, name, nn.Tensor(np.ones(shape, np.float32), requires_grad=True))
        assert capture_abstractly(make_step(mutated), get_batch([np.ones(SEQUENCE, np.float32)] * 2)) is None


def test_equal_models_share_the_proof_that_chunks_are_exact():
    x = make_data(20_000)[0]
    first_count, _ = count_forward_calls(partial(nn.Dense(2, 7).predict, x))
    second_count, output = count_forward_calls(partial((model := nn.Dense(2, 7)).predict, x))
    assert second_count < first_count
    np.testing.assert_allclose(output, x @ model.weight.data.T, atol=1e-6)
    normalised = nn.Sequential(model, partial(nn.softmax, axis=0))
    nn.Sequential(model, partial(nn.softmax, axis=1)).predict(x)
    np.testing.assert_allclose(normalised.predict(x).sum(axis=0), 1, rtol=1e-3)
