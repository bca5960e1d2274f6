"""`train` and `load` leave a model in eval mode. Training it further requires an explicit choice of mode."""

import weakref
from collections.abc import Iterable
from typing import Any

from ..ir.base_tracer import call_unmonitored


class EvalModeCheck:
    """The `pre_update_hook` of a model's parameters. Returns the reason to reject the update, or None."""

    has_gradient = False  # one of the parameters has had a gradient since the model was left in eval mode

    def __init__(self, layers: Iterable[Any]) -> None:
        self.layers = [weakref.ref(layer) for layer in layers]

    def is_reusable_for(self, layers: list[Any]) -> bool:
        return not self.has_gradient and [id(layer()) for layer in self.layers] == list(map(id, layers))

    def __call__(self) -> str | None:
        for reference in self.layers:
            layer = reference()
            if layer is not None and layer._left_in_eval and layer.acts_on_mode():
                return (
                    f"train() or load() left this model in eval mode, so its {layer.describe()} does not act "
                    "as in training. Call model.train() before your loop, or model.eval() if intended."
                )
        return None

    def check_update(self) -> None:
        """Reject a write to a parameter that follows a gradient, as an optimiser's `step` does."""
        if self.has_gradient and (reason := call_unmonitored(self)):
            raise RuntimeError(reason)
