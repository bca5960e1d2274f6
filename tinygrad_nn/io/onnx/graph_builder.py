"""A builder of ONNX graphs, in which a value is identified by its name."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ...ir.trace import Op
from .errors import ExportError
from .sizes import Axis, Quotient, Size, get_coefficients

OPSET = 18
_MAX_CONSTANT_BYTES = 2 * 10**9  # protobuf's limit is 2 GiB, and the nodes need some of it


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def name_values[Item](prefix: str, items: Sequence[Item]) -> dict[str, Item]:
    return {prefix if len(items) == 1 else f"{prefix}_{index}": item for index, item in enumerate(items)}


def _make_value_info(name: str, op: Op) -> onnx.ValueInfoProto:
    shape = [str(length) if isinstance(length, Size) else int(length) for length in op.shape]
    return helper.make_tensor_value_info(name, _get_element_type(op.dtype), shape)


def _iter_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Including the values that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _iter_inputs(inner_node)


def _require_within_size_limit(byte_count: int) -> None:
    if byte_count > _MAX_CONSTANT_BYTES:
        raise ExportError(
            f"its weights and constants take at least {byte_count:,} bytes, and an ONNX file holds at most "
            f"{_MAX_CONSTANT_BYTES:,} (2 GB). Use a narrower dtype, or export it in parts."
        )


class GraphBuilder:
    """`graph("Add", a, b)` adds a node and returns its result. Equal nodes and constants are shared."""

    def __init__(self, inputs: dict[str, Op], root: GraphBuilder | None = None) -> None:
        """A subgraph has a `root`, which holds its constants and computes its sizes."""
        self.inputs = inputs
        self._root = root or self
        self._value_numbers = itertools.count()
        self._nodes: dict[Any, onnx.NodeProto] = {}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._constants: dict[Any, onnx.TensorProto] = {}
        self._constant_bytes = 0
        self._failure_counts: dict[str, None] = {}  # an ordered set, with one entry for each check

    def create_subgraph(self) -> GraphBuilder:
        return GraphBuilder({}, self._root)

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}:{next(self._root._value_numbers)}"

    def add_input(self, op: Op) -> str:
        """A new input of the shape and dtype of `op`."""
        self.inputs[name := self._create_name("input")] = op
        return name

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_node(op_type, *inputs, output_count=1, **attributes)[0]

    def add_node(self, op_type: str, *inputs: str, output_count: int, **attributes: Any) -> list[str]:
        """The node's outputs. An input "" is an omitted one."""
        while not inputs[-1]:  # ONNX Runtime can crash on a trailing one
            inputs = inputs[:-1]
        key = (op_type, inputs, repr(attributes))
        if key not in self._nodes:
            outputs = [self._create_name(op_type) for _ in range(output_count)]
            self._nodes[key] = helper.make_node(op_type, inputs, outputs, **attributes)
            self._producers |= dict.fromkeys(outputs, self._nodes[key])
        return list(self._nodes[key].output)

    def get_producer(self, name: str) -> onnx.NodeProto | None:
        return self._producers.get(name)

    def is_finite_constant(self, name: str) -> bool:
        matches = [constant for constant in self._constants.values() if constant.name == name]
        return any(np.isfinite(numpy_helper.to_array(constant)).all() for constant in matches)

    def add_constant(self, value: Any, dtype: DTypeLike | None = np.int64, name: str | None = None) -> str:
        if self._root is not self:
            return self._root.add_constant(value, dtype, name)
        array = np.asarray(value, dtype)
        _require_within_size_limit(array.nbytes)  # before `tobytes` copies it
        key = name or (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constant_bytes += array.nbytes
            _require_within_size_limit(self._constant_bytes)
            self._constants[key] = numpy_helper.from_array(array, name or f"constant:{len(self._constants)}")
        return str(self._constants[key].name)

    def cast(self, x: str, source: DTypeLike, target: DTypeLike) -> str:
        return x if np.dtype(source) == np.dtype(target) else self("Cast", x, to=_get_element_type(target))

    def emit_sizes(self, lengths: Sequence[Size | int]) -> str:
        """An int64 vector, computed at run time if it depends on a dynamic axis."""
        if self._root is not self:
            return self._root.emit_sizes(lengths)
        polynomials = [get_coefficients(length) for length in lengths]
        summands = []
        for term in dict.fromkeys([term for polynomial in polynomials for term in polynomial] or [()]):
            coefficients = [polynomial.get(term, 0) for polynomial in polynomials]
            factors = [self._emit_factor(factor) for factor in term]
            if coefficients != [1] or not term:
                factors.append(self.add_constant(coefficients))
            summands.append(reduce(partial(self, "Mul"), factors))
        return reduce(partial(self, "Add"), summands)

    def _emit_factor(self, factor: Axis | Quotient) -> str:
        if isinstance(factor, Quotient):  # the file checks that the dividend is >= 0, so this rounds down
            return self("Div", self.emit_sizes([factor.dividend]), self.add_constant(factor.divisor))
        index, axis = factor.locations[0]
        return self("Shape", list(self.inputs)[index], start=axis, end=axis + 1)

    def multiply_sizes(self, lengths: Sequence[Size | int]) -> str:
        """An int64 vector that holds only the product of `lengths`."""
        product = self.add_constant([math.prod(n for n in lengths if not isinstance(n, Size))])
        for length in lengths:
            if isinstance(length, Size):
                product = self("Mul", product, self.emit_sizes([length]))
        return product

    def emit_size(self, length: Size | int) -> str:
        return (
            self("Squeeze", self.emit_sizes([length]))
            if isinstance(length, Size)
            else self.add_constant(length)
        )

    def reshape(self, x: str, shape: Sequence[Size | int]) -> str:
        if sum(isinstance(length, Size) for length in shape) == 1 and 0 not in shape:
            shape = [-1 if isinstance(length, Size) else length for length in shape]  # needs no run-time size
        return self("Reshape", x, self.emit_sizes(shape), allowzero=1)

    def arange(self, length: Size | int, trailing_axes: int = 0) -> str:
        count = self("Range", self.add_constant(0), self.emit_size(length), self.add_constant(1))
        return self.reshape(count, [length, *[1] * trailing_axes]) if trailing_axes else count

    def require(self, condition: str) -> str:
        """Make inference fail unless `condition` is true everywhere."""
        return self.fail_if(self("ReduceSum", self.cast(self("Not", condition), bool, np.int64), keepdims=0))

    def fail_if(self, failure_count: str) -> str:
        """Make inference fail if the int64 scalar `failure_count` is above 0."""
        self._failure_counts[failure_count] = None
        return failure_count

    def count_failures(self) -> str:
        return reduce(partial(self, "Add"), self._failure_counts)

    def guard_output(self, output: str) -> str:
        """ONNX has no assertion, but an index out of range is an error: so return [output][failure_count]."""
        if not self._failure_counts:
            return output
        wrapped = self("Unsqueeze", output, self.add_constant([0]))
        return self("Gather", wrapped, self.count_failures(), name=f"input out of range for {output}")

    def _build_graph(self, name: str, outputs: dict[str, tuple[str, Op]]) -> onnx.GraphProto:
        """The graph, without the nodes and constants that `outputs` do not depend on."""
        nodes = [helper.make_node("Identity", [value], [output]) for output, (value, _) in outputs.items()]
        needed = {value for value, _ in outputs.values()}
        for node in reversed(self._nodes.values()):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(_iter_inputs(node))
        return helper.make_graph(
            nodes[::-1],
            name,
            [_make_value_info(value, op) for value, op in self.inputs.items()],
            [_make_value_info(output, op) for output, (_, op) in outputs.items()],
            [constant for constant in self._constants.values() if constant.name in needed],
        )

    def finish_subgraph(self, outputs: Sequence[tuple[str, Op]]) -> onnx.GraphProto:
        return self._build_graph("body", {self._create_name("output"): output for output in outputs})

    def finish(self, outputs: dict[str, tuple[str, Op]]) -> onnx.ModelProto:
        graph = self._build_graph("model", outputs)
        # The oldest file version that has this opset, so that older runtimes open it.
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="tinygrad_nn")
