"""The names under which pickles refer to the library's classes and functions.

Keys such as "", "plot" and "nn.images" are module paths relative to `tinygrad_nn`.
"""

# For each public package, the objects that pickles contain although its `__all__` does not list them.
# A key is the object's stable name, and never changes. When the object moves, update the value.
INTERNAL_NAMES = {
    "": {
        "Diagnosis": "diagnostics:Diagnosis",
        "HookHandle": "nn.hooks:HookHandle",
        "IncompatibleKeys": "nn.state_dicts:IncompatibleKeys",
        "Jitted": "compiler.frontend.jit:Jitted",
        "LayerStatistics": "diagnostics.report:LayerRow",
        "ParameterGroup": "optim.parameter_groups:ParameterGroup",
        "Primitive": "autograd.core:Primitive",
        "compute_cosine_lr": "optim.schedules:_compute_cosine_lr",
        "compute_step_lr": "optim.schedules:_compute_step_lr",
        "compute_warmup_lr": "optim.schedules:_compute_warmup_lr",
        "require": "autograd:require",
        "sample_normal": "nn.init:_scaled_normal",
    },
    "plot": {
        "DecisionGrid": "plot.boundary:DecisionGrid",
    },
    "sklearn": {
        "Holdout": "sklearn.holdout:Holdout",
        "RawEpsilonAdam": "sklearn.solvers:RawEpsilonAdam",
        "VelocitySGD": "sklearn.solvers:VelocitySGD",
    },
}

# The migration table: for each public package, the names in pickles of 0.1.0 and 0.2.0, by defining module.
# Each is a stable name, or `released_name=stable_name`. Later versions write stable names, and need no entry.
RELEASED_NAMES = {
    "": {
        "autograd.backward": "_Backward=Tensor",
        "autograd.checks": "require",
        "autograd.conversions": "_Conversions=Tensor",
        "autograd.core": "Primitive Tensor",
        "autograd.custom": "gradcheck primitive",
        "autograd.methods": "_Methods=Tensor",
        "autograd.mode": "no_grad",
        "autograd.numpy_api.reductions": "logsumexp",
        "autograd.random": "Random RandomStream=Random manual_seed",
        "autograd.tensor": "Tensor",
        "autograd.transforms": "grad gradient jacobian value_and_grad",
        "io.onnx": "export_onnx",
        "io.weights": "load load_model save",
        "jit.function": "Jitted jit",
        "nn.activations": "LeakyReLU ReLU Sigmoid Softmax Tanh "
        "gelu leaky_relu log_softmax relu sigmoid silu softmax softplus step tanh",
        "nn.attention": "MultiheadAttention",
        "nn.functional": "functional_call",
        "nn.images": "AvgPool1d AvgPool2d Conv1d Conv2d Flatten MaxPool1d MaxPool2d",
        "nn.init": "_scaled_normal=sample_normal glorot_uniform he_normal normal zeros",
        "nn.labels": "accuracy onecold onehot",
        "nn.layers": "Dense Embedding Sequential",
        "nn.losses": "BCELoss CrossEntropy HuberLoss MAELoss MSELoss l1_penalty l2_penalty",
        "nn.module": "Module",
        "nn.recurrent": "GRU LSTM RNN",
        "nn.regularisers": "BatchNorm Dropout LayerNorm",
        "optim.minimize": "minimize",
        "optim.optimizer": "Optimizer",
        "optim.rules": "Adam AdamW SGD",
        "optim.schedules": "_cosine=compute_cosine_lr _stepped=compute_step_lr _warmed=compute_warmup_lr "
        "cosine_schedule step_schedule warmup_schedule",
        "training.diagnosis.examination": "diagnose",
        "training.diagnosis.report": "Diagnosis LayerRow=LayerStatistics",
        "training.history": "History",
        "training.loop": "train",
    },
    "plot": {
        "plot.boundary": "Plane=DecisionGrid decision_boundary",
        "plot.confusion": "confusion_matrix",
        "plot.curves": "activations history",
        "plot.diagram": "graph",
        "plot.dot": "to_dot",
        "plot.film": "Film",
        "plot.images": "image_grid",
        "plot.runs": "history",
        "plot.units": "network",
    },
    "sklearn": {
        "sklearn.classifier": "MLPClassifier",
        "sklearn.holdout": "Holdout",
        "sklearn.regressor": "MLPRegressor",
        "sklearn.solvers": "RawEpsilonAdam VelocitySGD",
    },
}
