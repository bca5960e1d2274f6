"""Hints for the Keras and PyTorch attributes and keywords that modules and losses do not have."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

_TRAIN_HINT = "Call the function train(model, loss, (X, y), optimizer, epochs=...)."
_CPU_HINT = "Everything runs on the CPU, so omit it. Layers take dtype=."
_ATTRIBUTE_HINT = "Keep it as an attribute, or in a list or dict that is one."
_BACKWARD_HOOK_HINT = "Keep the output in a forward hook, and read its .grad after backward()."
_DEVICE_HINTS = dict.fromkeys(["to", "cuda", "cpu", "device"], _CPU_HINT)

MODULE_HINTS = {
    **_DEVICE_HINTS,
    **dict.fromkeys(["fit", "fit_generator", "train_on_batch", "partial_fit"], _TRAIN_HINT),
    **dict.fromkeys(["float", "double", "half"], "Give the layers a dtype= when you build them."),
    **dict.fromkeys(["register_buffer", "register_parameter", "add_module", "add_weight"], _ATTRIBUTE_HINT),
    **dict.fromkeys(["save", "save_weights"], "Call the function save(path, model)."),
    **dict.fromkeys(["load", "load_weights"], "Call the function load(path, model)."),
    **dict.fromkeys(["trainable_variables", "trainable_weights"], "Call .parameters()."),
    **dict.fromkeys(["add", "append"], "Give all the layers at once: Sequential(first, second, ...)."),
    **dict.fromkeys(["summary", "count_params"], "print(model) shows the layers and counts the parameters."),
    **dict.fromkeys(["evaluate", "score"], "Use loss(model.predict(X), y) or accuracy(model.predict(X), y)."),
    "compile": f"The loss and the optimiser go to train, which also compiles. {_TRAIN_HINT}",
    "predict_proba": "Call .predict(X) on a model that ends in softmax or sigmoid.",
    "predict_classes": "Call onecold(model.predict(X)).",
    "get_weights": "Call .state_dict().",
    "set_weights": "Call .load_state_dict(state).",
    "requires_grad_": "Call .freeze(), or .freeze(False).",
    "apply": "Loop over .modules(). Layers take init= for their initial weights.",
    **dict.fromkeys(["named_modules", "named_children"], "Call .modules(), or .named_parameters()."),
    "register_forward_pre_hook": "Call .register_forward_hook(hook), which gets the inputs too.",
    **dict.fromkeys(["register_backward_hook", "register_full_backward_hook"], _BACKWARD_HOOK_HINT),
    "backward": "Call it on the cost: loss(model(x), y).backward().",
}
LOSS_HINTS = {
    **_DEVICE_HINTS,
    **dict.fromkeys(["backward", "item"], "Call it on the cost that loss(prediction, target) returns."),
    "forward": "Call the loss itself: loss(prediction, target).",
}

_SIZE_HINT = "Give a layer both its sizes, as in Dense(in_features, out_features)."
_KEYWORD_HINTS = {
    **dict.fromkeys(["units", "input_shape", "input_dim"], _SIZE_HINT),
    **dict.fromkeys(["weight", "pos_weight"], "Pass class_weight=, with one weight for each class."),
    "dim": "It is called axis here.",
    "rate": "It is called p here.",
    "use_bias": "It is called bias here.",
    "kernel_initializer": "It is called init here, and takes a function such as he_normal.",
    "kernel_regularizer": "Add l2_penalty(params) to the loss, or give the optimiser weight_decay=.",
    "return_sequences": "Every step is returned, unless you pass last=True.",
    "device": _CPU_HINT,
    "batch_first": "The batch axis is always first, so omit it.",
    "padding_mode": "The padding is zeros. For another mode, apply np.pad(x, widths, mode) before the layer.",
    "ceil_mode": "The output size is rounded down. To keep the last window, apply np.pad before the layer.",
    **dict.fromkeys(["kdim", "vdim"], "Project the memory to embed_dim with a Dense."),
    "key_padding_mask": "Pass lengths=, or memory_lengths= for the padding of memory.",
    "attn_mask": "Pass mask=, which is true where a step may attend: the inverse of PyTorch's boolean mask.",
    "is_causal": "Build the layer with causal=True.",
    "need_weights": "It is called return_weights here.",
    "inplace": "Tensors are never changed in place, so omit it.",
    "ignore_index": "Give those targets any class, and a sample_weight of 0.",
}


def reject_foreign_keywords(owner: type, method: Callable[..., Any], keywords: Iterable[str]) -> None:
    """Raise if one of `keywords` has a hint and is not a parameter of `method`."""
    for keyword in keywords:
        if keyword in _KEYWORD_HINTS and keyword not in inspect.signature(method).parameters:
            raise TypeError(f"{owner.__name__} takes no {keyword}=. {_KEYWORD_HINTS[keyword]}") from None
