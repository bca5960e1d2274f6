"""A trace: a computation represented as a flat list of ops, for the compiler and the ONNX exporter."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Array, Shape
from ..autograd.core import OpKind, Primitive, Tensor

# Source ops. A literal, which is a scalar or an array in a loop's body, holds its value. The others hold an
# index into the call's inputs, or into the trace's `tensors` or `constants`.
INPUT = Primitive("input", lambda arrays, index: arrays[index], kind=OpKind.SOURCE)
STATE = Primitive("tensor", INPUT.forward, kind=OpKind.SOURCE)
CONSTANT = Primitive("constant", INPUT.forward, kind=OpKind.SOURCE)
SCALAR = Primitive("scalar", np.frombuffer, kind=OpKind.SOURCE)
ARRAY = Primitive("array", np.frombuffer, kind=OpKind.SOURCE)

# Runtime checks. If one fails, the run's results are discarded.
REQUIRE = Primitive("require", np.all, kind=OpKind.CHECK)
REQUIRE_FINITE = Primitive("require_finite", lambda x: np.isfinite(x).all(), kind=OpKind.CHECK)


class Op(NamedTuple):
    """One op of a trace. Its index there is its value id, and `inputs` are the ids of earlier ops."""

    primitive: Primitive
    inputs: tuple[int, ...]
    params: tuple[tuple[str, Any], ...]
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def kind(self) -> OpKind:
        return self.primitive.kind

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def can_fail(self) -> bool:
        if self.kind is OpKind.LOOP:
            return bool(self.param("body").can_fail)
        return self.kind in (OpKind.CHECK, OpKind.OPAQUE)

    def replace_params(self, **changes: Any) -> Op:
        return self._replace(params=tuple((dict(self.params) | changes).items()))

    def param(self, key: str) -> Any:
        return dict(self.params)[key]


def make_literal_op(value: Array) -> Op:
    # As bytes, so that NaN equals itself and -0.0 differs from 0.0.
    return Op(
        SCALAR if value.size == 1 else ARRAY, (), (("bytes", value.tobytes()),), value.shape, value.dtype
    )


def get_literal_value(op: Op) -> Array:
    return np.frombuffer(op.param("bytes"), op.dtype).reshape(op.shape)


def prune_ops(
    ops: list[Op], roots: list[int], redundant_ids: Collection[int] = ()
) -> tuple[list[Op], list[int]]:
    """Dead code elimination: the ops that `roots` depend on or that can fail, and the new ids of `roots`."""
    ops, live_ids = list(ops), set(roots)
    loop_results: dict[int, list[int]] = {}  # by the id of the loop
    for value_id in reversed(range(len(ops))):
        op = ops[value_id]
        if value_id in live_ids or (op.can_fail and value_id not in redundant_ids):
            if op.kind is OpKind.LOOP_RESULT:
                loop_results.setdefault(op.inputs[0], []).append(value_id)
            elif op.kind is OpKind.LOOP:
                _prune_loop(ops, value_id, loop_results.get(value_id, []))
            live_ids.update((value_id, *ops[value_id].inputs))
    new_ids = {value_id: k for k, value_id in enumerate(sorted(live_ids))}
    renumbered = [
        ops[value_id]._replace(inputs=tuple([new_ids[k] for k in ops[value_id].inputs]))
        for value_id in new_ids
    ]
    return renumbered, [new_ids[k] for k in roots]


def _prune_loop(ops: list[Op], loop_id: int, result_ids: list[int]) -> None:
    """Remove from the loop at `ops[loop_id]` what `result_ids` do not depend on."""
    op, indices = ops[loop_id], [ops[value_id].param("index") for value_id in result_ids]
    body, operand_indices, result_indices = op.param("body").prune(frozenset(indices))
    ops[loop_id] = op.replace_params(body=body)._replace(
        inputs=tuple([op.inputs[k] for k in operand_indices])
    )
    for value_id, index in zip(result_ids, indices, strict=True):
        ops[value_id] = ops[value_id].replace_params(index=result_indices.index(index))


@dataclass(eq=False)
class Trace:
    ops: list[Op] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # state that persists between runs, such as weights
    constants: list[Array] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # value ids
    updates: dict[int, int] = field(default_factory=dict)  # index into `tensors` -> the id of its new value
