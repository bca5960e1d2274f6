"""What to import in place of the names that PyTorch and Keras use."""

import inspect
from typing import NoReturn

_REPLACEMENTS = {
    "Linear": "Dense(in_features, out_features)",
    "CrossEntropyLoss": "CrossEntropy(from_logits=True) on logits, or CrossEntropy() after softmax",
    "NLLLoss": "CrossEntropy(from_logits=True), which also takes the result of log_softmax",
    "CategoricalCrossentropy SparseCategoricalCrossentropy cross_entropy": "CrossEntropy()",
    "BCEWithLogitsLoss": "BCELoss(from_logits=True)",
    "BinaryCrossentropy BinaryCrossEntropy binary_cross_entropy": "BCELoss()",
    "MeanSquaredError MSE mse_loss": "MSELoss()",
    "L1Loss MeanAbsoluteError": "MAELoss()",
    "SmoothL1Loss Huber": "HuberLoss()",
    "BatchNorm1d BatchNorm2d BatchNorm3d BatchNormalization": "BatchNorm(num_features)",
    "LayerNormalization": "LayerNorm(normalized_shape)",
    "Conv1D": "Conv1d",
    "Conv2D": "Conv2d",
    "MaxPooling1D MaxPool1D": "MaxPool1d",
    "MaxPooling2D MaxPool2D": "MaxPool2d",
    "AveragePooling2D AvgPool2D": "AvgPool2d",
    "SimpleRNN": "RNN",
    "MultiHeadAttention": "MultiheadAttention",
    "GELU": "the function gelu",
    "SiLU": "the function silu",
    "Softplus": "the function softplus",
    "LogSoftmax": "the function log_softmax",
    "Relu RELU": "relu or ReLU()",
    "AdaptiveAvgPool2d GlobalAveragePooling2D": "lambda x: x.mean(axis=(2, 3)) for global average pooling",
    "Unflatten Reshape": "a function such as lambda x: x.reshape(-1, channels, height, width)",
    "interpolate UpSampling2D": "Upsample",
    "Conv2DTranspose": "ConvTranspose2d",
    "InstanceNorm1d InstanceNorm2d": "GroupNorm(num_features, num_features, affine=False)",
    "pad_sequence": "pad_sequences",
    "Identity": "lambda x: x",
    "Parameter Variable": "Tensor(values, requires_grad=True)",
    "tensor from_numpy": "Tensor(values)",
    "ModuleList ParameterList": "a plain list",
    "ModuleDict ParameterDict": "a plain dict",
    "Model Layer": "a subclass of Module, or Sequential",
    "Input InputLayer": "the first layer's own size, as in Dense(in_features, out_features)",
    "DataLoader TensorDataset": "train(model, loss, (X, y), optimizer, batch_size=32)",
    "fit Trainer": "train(model, loss, (X, y), optimizer)",
    "EarlyStopping": "train(..., validation=0.2, patience=5)",
    "one_hot to_categorical": "onehot(labels, classes)",
    "RMSprop Adagrad": "Adam, or a subclass of Optimizer",
    "StepLR": "step_schedule as the optimiser's lr",
    "CosineAnnealingLR": "cosine_schedule as the optimiser's lr",
    "clip_grad_norm_": "the optimiser's clip_norm=",
    "functional F": "the functions themselves, such as relu, and NumPy's functions",
    "MLPClassifier MLPRegressor": "the class of that name in tinygrad_nn.sklearn",
}


def raise_missing_attribute(name: str) -> NoReturn:
    """The package's `__getattr__`."""
    message = f"module 'tinygrad_nn' has no attribute {name!r}"
    for names, replacement in _REPLACEMENTS.items():
        if name in names.split():
            message = f"tinygrad_nn has no {name}. Use {replacement}."
            if _is_called_by_import():
                raise ImportError(message)
    raise AttributeError(message)


def _is_called_by_import() -> bool:
    """`from package import name` drops an AttributeError's text, and `hasattr` accepts no other error."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_handle_fromlist"
