"""A small neural-network library: a readable autograd engine, and training compiled for the CPU."""

from typing import TYPE_CHECKING

from . import numpy_api as numpy_api  # registers NumPy's functions for Tensors
from .autograd import Tensor, no_grad
from .compiler import jacobian, jit, vmap
from .diagnostics import diagnose
from .io import export_onnx, load, load_model, save
from .io.pickling import register_pickle_names as _register_pickle_names
from .nn import (
    GRU,
    LSTM,
    RNN,
    AvgPool1d,
    AvgPool2d,
    BatchNorm,
    BCELoss,
    Conv1d,
    Conv2d,
    CrossEntropy,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    HuberLoss,
    LayerNorm,
    LeakyReLU,
    MAELoss,
    MaxPool1d,
    MaxPool2d,
    Module,
    MSELoss,
    MultiheadAttention,
    ReLU,
    Sequential,
    Sigmoid,
    Softmax,
    Tanh,
    accuracy,
    functional_call,
    gelu,
    glorot_uniform,
    he_normal,
    l1_penalty,
    l2_penalty,
    leaky_relu,
    log_softmax,
    normal,
    onecold,
    onehot,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    step,
    tanh,
    zeros,
)
from .numpy_api.random import Random, manual_seed
from .numpy_api.reductions import logsumexp
from .ops.custom import primitive
from .optim import SGD, Adam, AdamW, Optimizer, cosine_schedule, step_schedule, warmup_schedule
from .optim.minimize import minimize
from .training import History, train
from .transforms.grad import grad, gradient, value_and_grad
from .transforms.gradcheck import gradcheck
from .transforms.jacobian import hessian
from .transforms.jacobian_products import jvp, vjp

if not TYPE_CHECKING:  # so that a type checker still finds misspelt names
    from .migration_hints import raise_missing_attribute as __getattr__  # noqa: F401

__version__ = "0.3.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Adam",
    "AdamW",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "History",
    "HuberLoss",
    "LayerNorm",
    "LeakyReLU",
    "MAELoss",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "Optimizer",
    "Random",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Tensor",
    "accuracy",
    "cosine_schedule",
    "diagnose",
    "export_onnx",
    "functional_call",
    "gelu",
    "glorot_uniform",
    "grad",
    "gradcheck",
    "gradient",
    "he_normal",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "l1_penalty",
    "l2_penalty",
    "leaky_relu",
    "load",
    "load_model",
    "log_softmax",
    "logsumexp",
    "manual_seed",
    "minimize",
    "no_grad",
    "normal",
    "onecold",
    "onehot",
    "primitive",
    "relu",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "step",
    "step_schedule",
    "tanh",
    "train",
    "value_and_grad",
    "vjp",
    "vmap",
    "warmup_schedule",
    "zeros",
]

_register_pickle_names(__name__)
