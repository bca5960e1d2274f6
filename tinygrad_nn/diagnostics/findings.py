"""Turns layer statistics into findings: messages that name a problem and its fix."""

import math
from collections.abc import Callable, Iterator

from .layer_statistics import MAX_FLAT_FRACTION, LayerAccumulator

# Healthy networks stay within these limits, before and after training.
_MAX_DEAD_FRACTION = 0.7  # high, since many units of a trained relu layer respond to few samples
_MAX_ALWAYS_DEAD_FRACTION = 0.5  # of units that respond to no sample,
_MAX_NARROW_WIDTH = 32  # unless more than this many other units remain
_MAX_SATURATED_FRACTION = 0.5
_MAX_SATURATED_OUTPUT_FRACTION = 0.4  # in a model that does not fit its data
_MIN_FIT_GAIN = 0.1  # how far below the loss on shuffled inputs a model that fits is, relative to that loss
_MAX_UNIFORM_LOSS_RATIO = 2.5  # for inputs of magnitude 1 or less
_MAX_SIGNAL_RATIO = 1000  # between a hidden layer and the output, in either direction
_MAX_GRADIENT_RMS = 1000
_MAX_INPUT_RMS, _MIN_INPUT_MAGNITUDE = 25, 0.05
_ZERO_LOSS_TOLERANCE = 1e-6


def collect_findings(
    layers: list[LayerAccumulator], loss: float, uniform_loss: float, get_shuffled_loss: Callable[[], float]
) -> list[str]:
    """Causes precede their effects, so the first finding is the one to act on. An unknown loss is NaN."""
    if not layers:
        return []
    findings = [message for layer in layers for message in _check_input_scale(layer)]
    if not math.isfinite(loss):
        return [*findings, _describe_overflow(layers)]
    for layer in layers:
        if layer.is_hidden:
            findings += _check_units(layer)
    findings += _check_saturation(layers, loss, uniform_loss, get_shuffled_loss)
    findings += _check_gradients([layer for layer in layers if layer.affects_loss] or layers, loss)
    return [*findings, *_check_loss(layers, loss, uniform_loss)]


def compute_signal_ratios(layers: list[LayerAccumulator]) -> list[float]:
    """The norm of the gradient at each layer's pre-activations, relative to that at the output layer."""
    output_layers = [layer for layer in layers if not layer.is_hidden] or layers[-1:]
    output_norm = max((layer.signal_norm for layer in output_layers), default=0.0)
    return [float(layer.signal_norm / output_norm) if output_norm else 0.0 for layer in layers]


def _check_input_scale(layer: LayerAccumulator) -> Iterator[str]:
    if layer.input_rms is None:
        return
    hint = "Subtract each feature's mean and divide by its standard deviation, or divide pixels by 255."
    if layer.input_rms.max() > _MAX_INPUT_RMS:
        yield (
            f"The inputs of {layer.name} are unscaled: feature {layer.input_rms.argmax()} has values of "
            f"about {layer.input_rms.max():.3g}, and the initial weights assume about 1. {hint}"
        )
    elif layer.max_abs_input < _MIN_INPUT_MAGNITUDE:
        yield (
            f"The inputs of {layer.name} are unscaled: none is larger than {layer.max_abs_input:.2g}, and "
            "the initial weights assume about 1. Divide each feature by its standard deviation."
        )


def _describe_overflow(layers: list[LayerAccumulator]) -> str:
    for layer in layers:
        if not math.isfinite(layer.output_moments[1]):
            return (
                f"The values are exploding: the outputs of {layer.name} are not finite. Rebuild the model "
                "with the default initial weights, and train it with a lower learning rate."
            )
    return (
        "The loss is not finite, so values are exploding or the loss takes log(0). Rebuild the model and "
        "lower the learning rate. Instead of a formula with log, use BCELoss or CrossEntropy."
    )


def _has_too_many_flat_units(layer: LayerAccumulator) -> bool:
    if not layer.flat_unit_count:
        return False
    if layer.is_saturating:  # a single saturated unit is how a trained network fits a sharp boundary
        return layer.flat_unit_count >= max(_MAX_SATURATED_FRACTION * layer.unit_count, 2)
    always_dead_count = layer.always_flat_unit_count
    is_bottleneck = (
        always_dead_count >= _MAX_ALWAYS_DEAD_FRACTION * layer.unit_count
        and layer.unit_count - always_dead_count <= _MAX_NARROW_WIDTH
    )
    return is_bottleneck or layer.flat_unit_count >= _MAX_DEAD_FRACTION * layer.unit_count


def _check_units(layer: LayerAccumulator) -> Iterator[str]:
    if layer.duplicate_unit_count:
        yield (
            f"{layer.duplicate_unit_count} of the {layer.unit_count} units of {layer.name} are copies of "
            "each other: their incoming weights are equal, so they compute the same function. Start from "
            "random weights, such as the default, init=glorot_uniform."
        )
    if not _has_too_many_flat_units(layer):
        return
    subject = f"{layer.flat_unit_count} of the {layer.unit_count} units of {layer.name} are"
    effect = f"the activation is flat on over {MAX_FLAT_FRACTION:.0%} of the samples, so they hardly learn"
    if layer.activation in ("step", "sign"):
        yield f"{subject} dead: the derivative of {layer.activation} is 0. Use tanh or relu instead."
    elif layer.is_saturating:
        yield (
            f"{subject} saturated: their pre-activations are so far from 0 that {effect}. Scale the inputs, "
            "start from smaller weights, or lower the learning rate."
        )
    else:
        yield (
            f"{subject} dead: their pre-activations are so negative that {effect}. Rebuild the model and "
            "train it with a lower learning rate, or use leaky_relu."
        )


def _check_saturation(
    layers: list[LayerAccumulator], loss: float, uniform_loss: float, get_shuffled_loss: Callable[[], float]
) -> Iterator[str]:
    """Training saturates many activations, so that is a fault only in a model that does not fit its data."""
    saturated = [
        layer
        for layer in layers
        if layer.is_hidden
        and layer.saturated_output_fraction >= _MAX_SATURATED_OUTPUT_FRACTION
        and not _has_too_many_flat_units(layer)
    ]
    if saturated and (loss > uniform_loss or _is_near_or_above(loss, get_shuffled_loss())):
        for layer in saturated:
            yield (
                f"{layer.saturated_output_fraction:.0%} of the activations of {layer.name} are saturated, "
                "and pass almost no gradient: the pre-activations are too large. Scale the inputs, or start "
                "from smaller weights, such as the default, init=glorot_uniform."
            )


def _is_near_or_above(loss: float, baseline: float) -> bool:
    return loss >= baseline - _MIN_FIT_GAIN * abs(baseline)


def _check_loss(layers: list[LayerAccumulator], loss: float, uniform_loss: float) -> Iterator[str]:
    # Unless an activation bounds them, the logits grow with the inputs, whose scale has its own finding.
    is_bounded = any(layer.is_hidden and layer.is_saturating for layer in layers)
    input_rms = None if is_bounded else layers[0].input_rms
    input_scale = 1 if input_rms is None else max(1, math.sqrt((input_rms**2).mean()))
    if loss > _MAX_UNIFORM_LOSS_RATIO * input_scale * uniform_loss > 0:
        yield (
            f"The loss is {loss:.3g}, far above the {uniform_loss:.3g} of a uniform guess: the model is "
            "confidently wrong. If it is untrained, its logits are too large, so start "
            f"{layers[-1].name} from smaller weights and a bias of 0. Otherwise, lower the learning rate."
        )


def _check_gradients(layers: list[LayerAccumulator], loss: float) -> Iterator[str]:
    ratios = dict(zip(layers, compute_signal_ratios(layers), strict=True))
    weakest, strongest = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
    steepest = max(layers, key=lambda x: math.inf if math.isnan(x.gradient_rms) else x.gradient_rms)
    hint = "Start from smaller weights, lower the learning rate, or give the optimiser clip_norm=1."
    if ratios[strongest] > _MAX_SIGNAL_RATIO:
        yield (
            f"The gradients are exploding: in {strongest.name} they are {ratios[strongest]:.2g} times as "
            f"large as at the output. {hint}"
        )
    elif not steepest.gradient_rms < _MAX_GRADIENT_RMS:
        yield (
            f"The gradients are exploding: those of {steepest.name} are about {steepest.gradient_rms:.2g}. "
            f"Scale the inputs and the targets to about 1. {hint}"
        )
    elif not ratios[strongest]:
        if abs(loss) > _ZERO_LOSS_TOLERANCE:
            yield (
                "The gradients are vanishing at the output: the loss is flat there, so no layer can learn. "
                "End the model with sigmoid or softmax for classes, or with no activation for a regression."
            )
    elif ratios[weakest] < 1 / _MAX_SIGNAL_RATIO:
        downstream = layers[layers.index(weakest) :]
        # Flat units already have a finding, and zero weights propagate gradients after their first update.
        if not any((x.is_hidden and _has_too_many_flat_units(x)) or x.has_zero_weights for x in downstream):
            yield (
                f"The gradients are vanishing: in {weakest.name} they are {ratios[weakest]:.2g} times as "
                "large as at the output. Use relu or tanh in the hidden layers, with init=he_normal "
                "or the default weights, or use fewer layers."
            )
