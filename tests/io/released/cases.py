"""What a release saves, and what to compute from it. It runs on every release, so it uses only public names.

`generate.py` calls a case's `build` and `observe` under a release. The tests call `observe` on what the
current version opens. After a change to an `observe` function or to the data, generate the archives again.
"""

import copy
import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import tinygrad_nn as nn
from tests.io.released import user_code

IMAGES = np.sin(np.arange(24 * 16.0) ** 2).reshape(24, 1, 4, 4)
SEQUENCES, TABLE = IMAGES[:, 0], IMAGES[:, 0, 0]
TOKENS = (TABLE * 2 + 2).astype(int)
LABELS = (TABLE[:, 0] > 0).astype(int)
COLUMNS = ["a", "b", "c", "d"]
METADATA = {"classes": ["no", "yes"], "epoch": 2}


class Case(NamedTuple):
    build: Callable
    observe: Callable  # returns numbers, strings and arrays, nested in lists and dicts
    since: str = "0.1.0"
    requires: tuple[str, ...] = ()  # optional packages
    tolerance: float = 1e-8


CASES: dict[str, Case] = {}


def make_frame():
    import pandas as pd

    return pd.DataFrame(TABLE, columns=COLUMNS)


# Training runs. Each is archived as a pickle and as a safetensors file.


class Run(NamedTuple):
    make_model: Callable
    x: np.ndarray = TABLE
    make_optimizer: Callable = partial(nn.Adam, lr=0.01)
    since: str = "0.1.0"
    has_user_code: bool = False  # if so, `load_model` cannot rebuild it
    backend: str = "numpy"
    tolerance: float = 1e-8

    def build_untrained(self):
        model = self.make_model()
        return model, self.make_optimizer(model.parameters())

    def build(self):
        model, optimizer = self.build_untrained()
        self.train(model, optimizer, self.backend)
        return model, optimizer

    def train(self, model, optimizer, backend):
        options = {"epochs": 2, "batch_size": 9, "validation": 0.25, "backend": backend}
        return nn.train(model, nn.CrossEntropy(from_logits=True), (self.x, LABELS), optimizer, **options)

    def observe(self, pair, backend="numpy"):
        model, optimizer = pair
        observed = {
            "state": model.state_dict(),
            "trainable": [parameter.requires_grad for parameter in model.parameters()],
            "training": model.training,
            "steps": optimizer.steps,
            "predictions": model.predict(self.x[:4]),
        }
        history = self.train(model, optimizer, backend)
        assert history.backend == backend
        return observed | {"loss": history.loss, "val_loss": history.val_loss, "next": model.state_dict()}


def make_dense(*arguments, **options):
    return nn.Dense(*arguments, dtype=float, **options)


def make_mlp():
    return nn.Sequential(make_dense(4, 3, nn.tanh), nn.Dropout(0.25), make_dense(3, 2))


def make_normalized_model():
    return nn.Sequential(
        *[make_dense(4, 4, bias=False), nn.BatchNorm(4, 1e-3, 0.3, dtype=float), nn.Tanh()],
        *[nn.BatchNorm(4, momentum=None, affine=False, dtype=float), nn.LayerNorm(4, 1e-2, dtype=float)],
        *[nn.LayerNorm(4, bias=False, dtype=float), nn.LayerNorm(4, elementwise_affine=False, dtype=float)],
        *[nn.Dropout(0.25), make_dense(4, 2)],
    )


def make_activation_model():
    modules = nn.LeakyReLU(0.2), nn.Tanh(), nn.ReLU(), nn.Sigmoid(), nn.Softmax(1)
    functions = nn.gelu, nn.silu, np.sin, partial(nn.leaky_relu, negative_slope=0.3), nn.log_softmax
    return nn.Sequential(
        make_dense(4, 4), *modules, make_dense(4, 4, nn.softplus), *functions, make_dense(4, 2)
    )


def make_image_model():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3, padding="same", activation=nn.tanh, dtype=float),
        *[nn.BatchNorm(2, dtype=float), nn.MaxPool2d(2, 1, 1)],
        nn.Conv2d(2, 2, (3, 2), (1, 2), (1, 0), bias=False, dtype=float),
        *[nn.AvgPool2d(2), nn.Flatten(), make_dense(4, 2)],
    )


def make_dilated_model():
    return nn.Sequential(
        *[nn.Conv2d(1, 2, 2, dilation=(2, 1), dtype=float), nn.Flatten(2)],
        nn.Conv1d(2, 2, 2, padding="same", dilation=3, activation=nn.tanh, dtype=float),
        *[nn.MaxPool1d(2, 1, dilation=2), nn.AvgPool1d(2), nn.Flatten(), make_dense(4, 2)],
    )


def make_decoder_model():
    return nn.Sequential(
        *[nn.ConvTranspose2d(1, 4, 3, 2, 1, 1, dtype=float), nn.GroupNorm(2, 4, dtype=float)],
        *[nn.Conv2d(4, 2, 3, 2, groups=2, dtype=float), nn.Upsample((2, 2), mode="bilinear"), nn.Flatten(2)],
        *[nn.ConvTranspose1d(2, 2, 2, groups=2, dtype=float), nn.Upsample(scale_factor=2)],
        *[nn.RMSNorm(10, dtype=float), nn.Flatten(), make_dense(20, 2)],
    )


def make_recurrent_model(name, **options):
    layer_class = partial(getattr(nn, name), dtype=float, **options)
    return nn.Sequential(
        layer_class(4, 2, 2, dropout=0.25, bidirectional=True), layer_class(4, 2, bias=False, last=True)
    )


def make_embedding_model():
    return nn.Sequential(nn.Embedding(5, 2, padding_idx=0, dtype=float), nn.Flatten(), make_dense(8, 2))


def make_attention_model():
    return nn.Sequential(
        nn.MultiheadAttention(4, 2, causal=True, dropout=0.25, bias=False, dtype=float),
        *[nn.MultiheadAttention(4, 1, bias=False, dtype=float), nn.Flatten(), make_dense(16, 2)],
    )


def make_shared_model():
    shared, tied = make_dense(4, 4, nn.tanh), make_dense(4, 4)
    tied.weight = shared.weight
    return nn.Sequential(shared, nn.Sequential(tied, shared), make_dense(4, 2))


def make_frozen_model():
    return nn.Sequential(nn.Sequential(make_dense(4, 4), nn.BatchNorm(4, dtype=float)).freeze(), make_mlp())


def make_model_of_copies():
    block = nn.Sequential(make_dense(4, 4, nn.tanh), nn.Dropout(0.25))
    return nn.Sequential(block, copy.deepcopy(block), make_dense(4, 2))


def make_float32_model():
    return nn.Sequential(nn.Dense(4, 3, nn.tanh), nn.BatchNorm(3), nn.Dropout(0.25), nn.Dense(3, 2))


RUNS = {
    "normalization": Run(make_normalized_model, make_optimizer=nn.SGD),
    "activations": Run(make_activation_model),
    "images": Run(make_image_model, IMAGES),
    "dilation": Run(make_dilated_model, IMAGES, since="0.2.0"),
    "decoder": Run(make_decoder_model, IMAGES, since="0.3.0"),
    "gru": Run(partial(make_recurrent_model, "GRU"), SEQUENCES),
    "lstm": Run(partial(make_recurrent_model, "LSTM"), SEQUENCES),
    "rnn": Run(partial(make_recurrent_model, "RNN"), SEQUENCES, since="0.2.0"),
    "rnn_relu": Run(partial(make_recurrent_model, "RNN", nonlinearity="relu"), SEQUENCES, since="0.2.0"),
    "embedding": Run(make_embedding_model, TOKENS),
    "attention": Run(make_attention_model, SEQUENCES, since="0.2.0"),
    "shared_weights": Run(make_shared_model),
    "frozen_layers": Run(make_frozen_model),
    "copied_blocks": Run(make_model_of_copies),
    "float32": Run(make_float32_model, make_optimizer=nn.SGD, tolerance=1e-4),
    "compiled": Run(make_mlp, backend="native"),
    "custom_module": Run(user_code.ResidualNetwork, has_user_code=True),
    "layer_subclass": Run(user_code.ScaledDense, has_user_code=True),
    "custom_noise": Run(
        lambda: nn.Sequential(user_code.GaussianNoise(), make_mlp()), since="0.2.0", has_user_code=True
    ),
    "jitted_layer": Run(
        lambda: nn.Sequential(nn.jit(make_dense(4, 4)), make_mlp()), since="0.2.0", has_user_code=True
    ),
}
OPTIMIZERS = {
    "sgd": partial(nn.SGD, momentum=0.8, nesterov=True, weight_decay=0.01),
    "adam": partial(nn.Adam, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.01, clip_norm=0.1),
    "adamw": partial(nn.AdamW, weight_decay=0.1),
    "custom_optimizer": partial(user_code.RMSProp, decay=0.8),
}
LEARNING_RATES = {
    "constant": 0.05,
    "step": nn.step_schedule(0.05, 3, 0.5),
    "cosine": nn.cosine_schedule(0.05, 7, 0.01),
    "warmup": nn.warmup_schedule(0.05, 6),
    "warmup_cosine": nn.warmup_schedule(nn.cosine_schedule(0.05, 4), 5),
    "custom_schedule": user_code.compute_inverse_time_rate,
}


def make_grouped_optimizer(parameters):
    first, *others = parameters
    return nn.AdamW(
        [{"params": [first], "lr": LEARNING_RATES["cosine"]}, {"params": others}], 0.01, lazy=True
    )


OPTIMIZER_RUNS = {
    f"{optimizer_name}_{lr_name}": Run(make_mlp, make_optimizer=partial(make_optimizer, lr=lr))
    for optimizer_name, make_optimizer in OPTIMIZERS.items()
    for lr_name, lr in LEARNING_RATES.items()
}
RUNS |= OPTIMIZER_RUNS
RUNS["parameter_groups"] = Run(make_mlp, make_optimizer=make_grouped_optimizer, since="0.3.0")
CASES |= {name: Case(run.build, run.observe, run.since, (), run.tolerance) for name, run in RUNS.items()}


# Models and optimisers outside `train`.


def accumulate_gradients(model):
    nn.CrossEntropy(from_logits=True)(model(TABLE), LABELS).backward()


def build_manual_loop(step_count, training=True):
    """A model and its optimiser between `backward` and `step`."""
    model = make_normalized_model().train(training)
    optimizer = nn.SGD(model.parameters(), momentum=0.9)
    accumulate_gradients(model)
    for _ in range(step_count):
        optimizer.step()
        optimizer.zero_grad()
        accumulate_gradients(model)
    return model, optimizer


def observe_manual_loop(pair):
    model, optimizer = pair
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        accumulate_gradients(model)
    return {"training": model.training, "steps": optimizer.steps, "state": model.state_dict()}


def observe_eval_mode_error(pair):
    """A model that `train` left in eval mode rejects a step until `.train()` is called."""
    model, optimizer = pair
    accumulate_gradients(model)
    try:
        optimizer.step()
    except RuntimeError as error:
        return ["eval mode" in str(error), observe_manual_loop((model.train(), optimizer))]
    return None


def build_frame_model():
    model = make_mlp()
    nn.train(model, nn.CrossEntropy(from_logits=True), (make_frame(), LABELS), nn.SGD(model.parameters()))
    return model


def build_running_center():
    model = user_code.RunningCenter()
    model(nn.Tensor(TABLE))
    return model


def observe_running_center(model):
    return [model.output.data, model(nn.Tensor(TABLE[:2])).data, model(nn.Tensor(TABLE[:2])).data]


def build_repeatedly_called_model():
    model = make_mlp()
    for _ in range(3000):  # enough calls for `predict` to compile
        model.predict(TABLE)
    return model


CASES |= {
    "before_first_step": Case(partial(build_manual_loop, 0), observe_manual_loop),
    "pending_gradients": Case(partial(build_manual_loop, 2), observe_manual_loop),
    "explicit_eval_mode": Case(partial(build_manual_loop, 2, False), observe_manual_loop),
    "eval_mode_after_train": Case(Run(make_mlp).build, observe_eval_mode_error, "0.2.0"),
    "input_columns": Case(
        build_frame_model, lambda model: model.predict(make_frame()[COLUMNS[::-1]]), "0.2.0", ("pandas",)
    ),
    "compiled_predict": Case(build_repeatedly_called_model, lambda model: model.predict(TABLE)),
    "running_statistics": Case(build_running_center, observe_running_center),
    "indirect_layers": Case(user_code.IndirectLayers, lambda model: model.predict(TABLE)),
    "bound_method": Case(lambda: make_mlp().predict, lambda predict: predict(TABLE)),
    "sequential_slice": Case(lambda: make_mlp()[:2], lambda model: model(TABLE).data),
    "state_dict": Case(lambda: make_normalized_model().state_dict(), dict),
}


# Tensors.


def build_parameter():
    parameter = nn.Tensor([1.0, 2.0], requires_grad=True, name="w")
    user_code.sum_cubes(parameter).backward()
    return parameter


def build_frozen_parameter():
    return make_dense(2, 2).freeze().weight


def observe_tensor(tensor):
    observed = [tensor.data.copy(), tensor.dtype.name, tensor.name, tensor.requires_grad]
    if tensor.requires_grad:
        user_code.sum_cubes(tensor).backward()  # adds to the saved gradient
    module = nn.Module()
    module.tensor = tensor
    return [*observed, tensor.grad, len(module.parameters())]


CASES |= {
    "parameter": Case(build_parameter, observe_tensor),
    "frozen_parameter": Case(build_frozen_parameter, observe_tensor),
    "detached_tensor": Case(lambda: (2 * build_parameter()).detach(), observe_tensor),
    "scalar_tensor": Case(lambda: nn.Tensor(1.5), observe_tensor),
    "empty_tensor": Case(lambda: nn.Tensor(np.zeros((0, 2))), lambda tensor: tensor.shape),
    "softmax_probabilities": Case(
        lambda: nn.softmax(nn.Tensor(TABLE)), lambda p: [p.data, nn.CrossEntropy()(p, LABELS).item()]
    ),
    "sigmoid_probabilities": Case(
        lambda: nn.sigmoid(nn.Tensor(TABLE[:, 1])), lambda p: [p.data, nn.BCELoss()(p, LABELS).item()]
    ),
    "gradient_dict": Case(
        lambda: nn.gradient(partial(user_code.sum_cubes, w := build_parameter()), [w]),
        lambda gradients: [[parameter.data, gradients[parameter]] for parameter in gradients],
    ),
}
CASES |= {
    f"{dtype}_tensor": Case(partial(nn.Tensor, TOKENS[:2].astype(dtype)), observe_tensor)
    for dtype in ("bool", "uint8", "int64", "float16", "float32")
}


# Functions: activations, initialisers, losses and transforms.


def observe_function(function):
    """The output on `TABLE[:2]`, and the gradient of a weighted sum of it."""
    x = nn.Tensor(TABLE[:2], requires_grad=True)
    output = function(x)
    (output * np.arange(1, output.size + 1).reshape(output.shape)).sum().backward()
    return [output.data, x.grad]


def observe_output(function):
    return function(nn.Tensor(TABLE[:2])).data


def observe_initializer(initializer):
    return initializer((2, 3), np.random.default_rng(0))


def observe_loss(prepare, target, loss):
    return observe_function(lambda x: loss(prepare(x), target))


def observe_jitted(function):
    return [observe_output(function), function.backend]


def build_called_jit(backend):
    function = nn.jit(user_code.mish, backend=backend)
    observe_output(function)
    return function


def get_public_name(name):
    module_name, _, attribute = f"tinygrad_nn.{name}".rpartition(".")
    return getattr(importlib.import_module(module_name), attribute)


ACTIVATION_NAMES = [
    "relu",
    "leaky_relu",
    "tanh",
    "sigmoid",
    "softmax",
    "log_softmax",
    "softplus",
    "gelu",
    "silu",
]
CASES |= {name: Case(partial(get_public_name, name), observe_function) for name in ACTIVATION_NAMES}
CASES |= {
    name: Case(partial(get_public_name, name), observe_initializer)
    for name in ("glorot_uniform", "he_normal", "zeros")
}
LOG_LOSS_OPTIONS = {"from_logits": True, "label_smoothing": 0.1}
CASES |= {
    "step": Case(lambda: nn.step, observe_output),
    "normal_initializer": Case(lambda: nn.normal(0.3), observe_initializer),
    "mse_loss": Case(nn.MSELoss, partial(observe_loss, np.positive, TABLE[2:4])),
    "mae_loss": Case(nn.MAELoss, partial(observe_loss, np.positive, TABLE[2:4])),
    "huber_loss": Case(partial(nn.HuberLoss, 0.3), partial(observe_loss, np.positive, TABLE[2:4])),
    "summed_loss": Case(
        partial(nn.MSELoss, reduction="sum"), partial(observe_loss, np.positive, TABLE[2:4]), "0.3.0"
    ),
    "bce_loss": Case(nn.BCELoss, partial(observe_loss, nn.sigmoid, TABLE[2:4] > 0)),
    "bce_loss_options": Case(
        partial(nn.BCELoss, class_weight=[1, 3], **LOG_LOSS_OPTIONS),
        partial(observe_loss, np.positive, TABLE[2:4] > 0),
    ),
    "cross_entropy": Case(nn.CrossEntropy, partial(observe_loss, nn.softmax, [0, 3])),
    "cross_entropy_options": Case(
        partial(nn.CrossEntropy, class_weight=[1, 3], axis=0, **LOG_LOSS_OPTIONS),
        partial(observe_loss, np.positive, [0, 1, 1, 0]),
    ),
    "jit_numpy": Case(partial(build_called_jit, "numpy"), observe_jitted, "0.2.0"),
    "jit_native": Case(partial(build_called_jit, "native"), observe_jitted, "0.2.0"),
    "jit_decorator": Case(lambda: user_code.decorated_mish, observe_output, "0.2.0"),
    "jit_model": Case(lambda: nn.jit(make_mlp().eval()), observe_output, "0.2.0"),
    "jit_method": Case(lambda: nn.jit(make_mlp().eval().forward), observe_output, "0.2.0"),
    "grad_wrapper": Case(lambda: nn.grad(user_code.sum_cubes), observe_output),
    "value_and_grad_wrapper": Case(
        lambda: nn.value_and_grad(user_code.sum_cubes), lambda function: [x.data for x in function(TABLE)]
    ),
    "jacobian_wrapper": Case(lambda: nn.jacobian(user_code.mish), observe_output),
    "vmap_wrapper": Case(lambda: nn.vmap(user_code.sum_cubes), observe_output, "0.2.0"),
    "primitive_wrapper": Case(lambda: nn.primitive(np.sin, None), observe_output),
}


# Random streams, and the results of `train`, `diagnose`, `minimize` and `Film`.


def build_random():
    random = nn.Random(3)
    random.normal(size=2)
    return random


def observe_random(random):
    draws = random.random(2), random.uniform(1, 2, 2), random.normal(size=2), random.integers(0, 100, 2)
    return [draw.data for draw in draws]


def build_history():
    model, options = make_mlp(), {"epochs": 3, "validation": 0.25, "metrics": [nn.accuracy]}
    loss = nn.CrossEntropy(from_logits=True)
    return nn.train(model, loss, (TABLE, LABELS), nn.SGD(model.parameters()), **options)


def observe_history(history):
    names = "loss", "epoch_loss", "val_loss", "metrics", "val_metrics", "backend", "backend_reason"
    return [type(history) is nn.History, repr(history)[:8], *(getattr(history, name) for name in names)]


def build_divergence_error():
    model = make_dense(4, 1)
    try:
        nn.train(model, nn.MSELoss(), (TABLE, LABELS), nn.SGD(model.parameters(), 1e30), epochs=20)
    except FloatingPointError as error:
        return error


def build_diagnosis():
    return nn.diagnose(make_mlp(), nn.CrossEntropy(from_logits=True), (1000 * TABLE, LABELS))


def observe_diagnosis(diagnosis):
    names = "name", "activation", "spread", "dead", "saturated", "gradient", "signal"
    layers = [[getattr(layer, name) for name in names] for layer in diagnosis.layers]
    return [layers, diagnosis.findings, diagnosis.loss, diagnosis.rows, layers[0][0] in repr(diagnosis)]


def build_minimize_result():
    w = build_parameter()
    return nn.minimize(lambda: np.sum((w - 3) ** 2), [w])


def record_film(model, film):
    data, optimizer = (TABLE[:, :2], LABELS), nn.SGD(model.parameters())
    nn.train(model, nn.BCELoss(), data, optimizer, epochs=3, callbacks=[film], rng=0)
    return model, film


def build_film():
    model = make_dense(2, 1, nn.sigmoid)
    return record_film(model, get_public_name("plot.Film")(model, TABLE[:, :2], LABELS, frames=2))


def observe_film(pair):
    _, film = record_film(*pair)
    return [len(film), repr(film), "data:image/gif" in film._repr_html_()]


CASES |= {
    "random": Case(build_random, observe_random, "0.2.0"),
    "history": Case(build_history, observe_history),
    "divergence_error": Case(build_divergence_error, lambda error: observe_history(error.history), "0.2.0"),
    "diagnosis": Case(build_diagnosis, observe_diagnosis, "0.2.0"),
    "minimize_result": Case(build_minimize_result, lambda result: [result.fun, result.backend], "0.2.0"),
    "film": Case(build_film, observe_film, "0.2.0"),
}


# scikit-learn estimators.


def make_estimator(class_name, **options):
    defaults = {"hidden_layer_sizes": (3, 2), "activation": "tanh", "max_iter": 3, "batch_size": 9}
    return get_public_name(f"sklearn.{class_name}")(**defaults | options, random_state=0)


def fit_estimator(estimator, y, x=TABLE):
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return estimator.fit(x, y)


def build_estimator(class_name, y, options):
    return fit_estimator(make_estimator(class_name, **options), y)


def observe_predictions(estimator, x=TABLE[:6]):
    return [getattr(estimator, name)(x) for name in ("predict", "predict_proba") if hasattr(estimator, name)]


def observe_estimator(y, estimator):
    """Its attributes and predictions, before and after training continues."""
    names = "coefs_", "intercepts_", "n_iter_", "t_", "loss_", "loss_curve_", "validation_scores_", "classes_"
    observed = {name: copy.deepcopy(getattr(estimator, name, None)) for name in names}
    observed |= {
        "predictions": observe_predictions(estimator),
        "hidden_outputs": estimator.hidden_outputs(TABLE[:2]),
        "module": estimator.to_module().predict(TABLE[:2]),
    }
    if estimator.solver == "lbfgs" or estimator.early_stopping:
        fit_estimator(estimator.set_params(warm_start=True), y)
    else:
        estimator.partial_fit(TABLE, y)
    return observed | {"next": observe_predictions(estimator)}


def build_streamed_classifier():
    classifier = make_estimator("MLPClassifier")
    for _ in range(100):  # enough calls for `partial_fit` to compile
        classifier.partial_fit(TABLE, LABELS, classes=[0, 1])
    return classifier


def build_pipeline():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(StandardScaler(), make_estimator("MLPClassifier"))
    return fit_estimator(pipeline.set_output(transform="pandas"), LABELS, make_frame())


TEXT_LABELS, MULTIPLE_LABELS = np.array(list("abc") * 8), (TABLE[:, :3] > 0).astype(int)
ESTIMATORS = {
    "binary": ("MLPClassifier", LABELS, {}),
    "multiclass": ("MLPClassifier", TEXT_LABELS, {"solver": "sgd", "learning_rate": "invscaling"}),
    "multilabel": ("MLPClassifier", MULTIPLE_LABELS, {"solver": "sgd", "learning_rate": "adaptive"}),
    "lbfgs": ("MLPClassifier", LABELS, {"solver": "lbfgs"}),
    "early_stopping": ("MLPClassifier", LABELS, {"early_stopping": True, "validation_fraction": 0.25}),
    "class_weight": ("MLPClassifier", LABELS, {"class_weight": {0: 1, 1: 3}, "batch_size": 24}),
    "dropout": ("MLPClassifier", LABELS, {"dropout": [0.25, 0], "activation": ["gelu", np.tanh]}),
    "learned_activation": ("MLPRegressor", TABLE[:, 0], {"activation": [user_code.PReLU(), user_code.mish]}),
    "multioutput": ("MLPRegressor", TABLE[:, :2], {"activation": "logistic"}),
    "poisson": ("MLPRegressor", TOKENS[:, 0], {"loss": "poisson", "activation": "softplus"}),
    "huber": ("MLPRegressor", TABLE[:, 0], {"loss": "huber", "huber_delta": 0.2, "activation": "relu"}),
    "absolute_error": ("MLPRegressor", TABLE[:, 0], {"loss": "absolute_error", "activation": "identity"}),
}
CASES |= {
    f"estimator_{name}": Case(
        partial(build_estimator, class_name, y, options), partial(observe_estimator, y), requires=("sklearn",)
    )
    for name, (class_name, y, options) in ESTIMATORS.items()
}
CASES |= {
    "estimator_streamed": Case(
        build_streamed_classifier, partial(observe_estimator, LABELS), requires=("sklearn",)
    ),
    "estimator_unfitted": Case(
        partial(make_estimator, "MLPRegressor"),
        lambda estimator: observe_predictions(fit_estimator(estimator, LABELS)),
        requires=("sklearn",),
    ),
    "estimator_pipeline": Case(
        build_pipeline,
        lambda pipeline: [pipeline[-1].feature_names_in_, observe_predictions(pipeline, make_frame())],
        requires=("sklearn", "pandas"),
    ),
}


def build_tabular_estimator(class_name, y):
    estimator = get_public_name(f"sklearn.{class_name}")(
        n_estimators=2, hidden_layer_sizes=(3,), random_state=0
    )
    return estimator.fit(make_raw_frame(), y)


def make_raw_frame():
    return make_frame().assign(kind=TEXT_LABELS, count=np.where(LABELS, TABLE[:, 0], np.nan))


CASES |= {
    f"estimator_{class_name}": Case(
        partial(build_tabular_estimator, class_name, y),
        lambda estimator: observe_predictions(estimator, make_raw_frame()[:6]),
        "0.3.0",
        ("sklearn", "pandas"),
        tolerance=1e-5,  # the networks are float32
    )
    for class_name, y in (("TabularClassifier", TEXT_LABELS), ("TabularRegressor", TABLE[:, 1]))
}
