"""A minimal builder of textual LLVM IR, several times faster to import and run than llvmlite's own.

No optimisation pass runs on the result, so each kernel does its own hoisting and unrolling.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np

from ..memory import CONTEXT_WORDS, MAX_TILE_SIZE, DType, KernelContext
from .target import Target

BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
type IntOperand = int | str  # a constant, or the name of an i64 SSA value


def get_element_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _format_literal(value: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(int(value))


@dataclass(eq=False, slots=True)
class Vector:
    """A vector SSA value. Its operators emit instructions."""

    builder: IRBuilder
    name: str
    dtype: DType
    lanes: int
    literal: Any = None

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {get_element_type(self.dtype)}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def coerce(self, other: Any) -> Vector:
        return (
            other if isinstance(other, Vector) else self.builder.make_constant(other, self.dtype, self.lanes)
        )

    def emit_result(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Vector:
        return Vector(
            self.builder,
            self.builder.emit_value(instruction),
            self.dtype if dtype is None else dtype,
            lanes or self.lanes,
        )

    def emit_binary(self, opcode: str, other: Any) -> Vector:
        return self.emit_result(f"{opcode} {self}, {self.coerce(other).name}")

    def _emit_arithmetic(self, opcode: str, other: Any) -> Vector:
        # `contract` permits fused multiply-adds. It is the only fast-math flag used.
        return self.emit_binary(f"f{opcode} contract" if self.dtype.kind == "f" else opcode, other)

    def __add__(self, other: Any) -> Vector:
        return self | other if self.dtype == BOOL else self._emit_arithmetic("add", other)

    def __sub__(self, other: Any) -> Vector:
        return self._emit_arithmetic("sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self._emit_arithmetic("mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self.emit_binary("fdiv", other)

    def __neg__(self) -> Vector:
        return self.emit_result(f"fneg {self}") if self.dtype.kind == "f" else self.coerce(0) - self

    def __and__(self, other: Any) -> Vector:
        return self.emit_binary("and", other)

    def __or__(self, other: Any) -> Vector:
        return self.emit_binary("or", other)

    def __xor__(self, other: Any) -> Vector:
        return self.emit_binary("xor", other)

    def __invert__(self) -> Vector:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lshift__(self, count: Any) -> Vector:
        return self.emit_binary("shl", count)

    def __rshift__(self, count: Any) -> Vector:
        return self.emit_binary("ashr" if self.dtype.kind == "i" else "lshr", count)

    def compare(self, relation: str, other: Any) -> Vector:
        """`relation` is eq, ne, lt, le, gt or ge. As in NumPy, only ne is true for NaN."""
        if self.dtype.kind == "f":
            opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            sign = "s" if self.dtype.kind == "i" else "u"
            opcode = f"icmp {relation}" if relation in ("eq", "ne") else f"icmp {sign}{relation}"
        return self.emit_result(f"{opcode} {self}, {self.coerce(other).name}", BOOL)

    def select(self, if_true: Any, if_false: Any) -> Vector:
        template = if_true if isinstance(if_true, Vector) else if_false
        return self.emit_result(
            f"select {self}, {template.coerce(if_true)}, {template.coerce(if_false)}", template.dtype
        )

    def select_uniform(self, condition: str, otherwise: Vector) -> Vector:
        """Like `select`, with one scalar `condition` for all lanes."""
        return self.emit_result(f"select i1 {condition}, {self}, {otherwise}")

    def convert(self, opcode: str, dtype: DType) -> Vector:
        return self.emit_result(f"{opcode} {self} to <{self.lanes} x {get_element_type(dtype)}>", dtype)

    def call_intrinsic(self, name: str, *others: Any) -> Vector:
        arguments = [self, *map(self.coerce, others)]
        element = f"{self.dtype.kind.replace('u', 'i')}{8 * self.dtype.itemsize}"
        function = f"{self.type} @llvm.{name}.v{self.lanes}{element}"
        self.builder.declare(f"{function}({', '.join([self.type] * len(arguments))})")
        return self.emit_result(f"call {function}({', '.join(map(str, arguments))})")

    def shuffle(self, indices: Sequence[int], other: Vector | None = None) -> Vector:
        """The lanes at `indices` of the concatenation of `self` and `other`."""
        if other is None and list(indices) == list(range(self.lanes)):
            return self
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {lane_index}' for lane_index in indices)}>"
        return self.emit_result(f"shufflevector {self}, {other or self}, {mask}", lanes=len(indices))

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """A horizontal reduction to one lane. The lane count must be a power of two."""
        total = self
        while half := total.lanes // 2:
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total

    def extract_lane(self, index: int) -> str:
        return self.builder.emit_value(f"extractelement {self}, i32 {index}")

    def any(self) -> str:
        return self.builder.emit_value(
            f"icmp ne i{self.lanes} {self.builder.emit_value(f'bitcast {self} to i{self.lanes}')}, 0"
        )


def concatenate_vectors(parts: list[Vector]) -> Vector:
    """Concatenate `parts`, which have equal types and whose count is a power of two."""
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class Pointer(NamedTuple):
    builder: IRBuilder
    name: str
    dtype: DType

    def offset_by_bytes(self, index: IntOperand, stride: IntOperand = 1) -> Pointer:
        return self._offset_pointer(index, stride, 1)

    def offset_by(self, index: IntOperand, stride: IntOperand = 1) -> Pointer:
        return self._offset_pointer(index, stride, self.dtype.itemsize)

    def _offset_pointer(self, index: IntOperand, stride: IntOperand, unit_bytes: int) -> Pointer:
        if index == 0 or stride == 0:
            return self
        offset = self.builder.mul(index, stride)
        name = self.builder.emit_value(f"getelementptr i{8 * unit_bytes}, ptr {self.name}, i64 {offset}")
        return Pointer(self.builder, name, self.dtype)

    def load(self, lanes: int, stride: int = 1) -> Vector:
        if stride == 0:
            return self.load(1).shuffle([0] * lanes)
        if stride != 1 and lanes > 1:
            return concatenate_vectors([self.offset_by(lane, stride).load(1) for lane in range(lanes)])
        stored = np.dtype(np.uint8) if self.dtype == BOOL else self.dtype
        name = self.builder.emit_value(
            f"load <{lanes} x {get_element_type(stored)}>, ptr {self.name}, align 1"
        )
        value = Vector(self.builder, name, stored, lanes)
        return value.compare("ne", 0) if self.dtype == BOOL else value

    def prefetch(self) -> None:
        """Emit a prefetch hint, which cannot fault at any address."""
        self.builder.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.builder.write(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 3, i32 1)")

    def load_index(self) -> str:
        value = self.load(1)
        return (value if value.dtype.itemsize == 8 else value.convert("sext", INT64)).extract_lane(0)

    def store(self, value: Vector, stride: int = 1) -> None:
        if stride != 1 and value.lanes > 1:
            for lane in range(value.lanes):
                self.offset_by(lane, stride).store(value.shuffle([lane]))
            return
        value = value.convert("sext", np.dtype(np.int8)) if value.dtype == BOOL else value
        self.builder.write(f"store {value}, ptr {self.name}, align 1")


class ScalarArguments(list[int]):
    """Lengths and strides that are passed to a kernel, so that layers of different widths share it."""

    def add_argument(self, value: int) -> str:
        """Append `value`, and return its SSA name in the kernel."""
        self.append(value)
        return f"%n{len(self) - 1}"


class IRBuilder:
    """Builds the body of `void kernel(ptr call, ptr context)`.

    `call` points to a count, a (base, offset) pair for each operand, and the `ScalarArguments`. A base is the
    index of a `KernelContext` word or of an entry in the `STATE` list.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.signature = "void @{name}(ptr %call, ptr %context)"
        self.lines = ["entry:"]
        self.declarations: dict[str, None] = {}
        self.block = "entry"

    def finish_function(self, name: str) -> list[str]:
        return [f"define {self.signature.format(name=name)} #0 {{", *self.lines, "ret void", "}"]

    def write(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit_value(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def declare(self, function: str) -> None:
        self.declarations[f"declare {function}"] = None

    def make_constant(self, value: Any, dtype: DType, lanes: int) -> Vector:
        return Vector(
            self, f"splat ({get_element_type(dtype)} {_format_literal(value, dtype)})", dtype, lanes, value
        )

    def make_index_vector(self, index: IntOperand) -> Vector:
        return Vector(self, self.emit_value(f"insertelement <1 x i64> poison, i64 {index}, i32 0"), INT64, 1)

    def emit_integer_op(self, opcode: str, a: IntOperand, b: IntOperand) -> IntOperand:
        """Emit the i64 instruction or min/max intrinsic `opcode`, folding constants."""
        if isinstance(a, int) and isinstance(b, int) and opcode in ("add", "sub", "mul"):
            return {"add": a + b, "sub": a - b, "mul": a * b}[opcode]
        if opcode.endswith(("min", "max")):
            self.declare(f"i64 @llvm.{opcode}.i64(i64, i64)")
            return self.emit_value(f"call i64 @llvm.{opcode}.i64(i64 {a}, i64 {b})")
        if opcode == "mul" and 1 in (a, b):
            return b if a == 1 else a
        return self.emit_value(f"{opcode} i64 {a}, {b}")

    add = partialmethod(emit_integer_op, "add")
    sub = partialmethod(emit_integer_op, "sub")
    mul = partialmethod(emit_integer_op, "mul")
    udiv = partialmethod(emit_integer_op, "udiv")
    smin = partialmethod(emit_integer_op, "smin")
    umin = partialmethod(emit_integer_op, "umin")

    def icmp(self, relation: str, a: IntOperand, b: IntOperand) -> str:
        return self.emit_value(f"icmp {relation} i64 {a}, {b}")

    def get_word_pointer(self, pointer: str, index: IntOperand) -> str:
        return self.emit_value(f"getelementptr i64, ptr {pointer}, i64 {index}")

    def load_word(self, pointer: str, index: IntOperand) -> str:
        return self.emit_value(f"load i64, ptr {self.get_word_pointer(pointer, index)}")

    def store_word(self, pointer: str, index: IntOperand, value: IntOperand) -> None:
        self.write(f"store i64 {value}, ptr {self.get_word_pointer(pointer, index)}")

    def return_if(self, condition: str) -> None:
        label = f"return{len(self.lines)}"
        self.write(f"br i1 {condition}, label %{label}, label %{label}.else")
        self.start_block(label)
        self.write("ret void")
        self.start_block(f"{label}.else")

    def emit_next_call(self, cursor: str, context: str) -> None:
        """Run the kernel call that the pointer at `cursor` points to, and advance that pointer."""
        call = self.emit_value(f"load ptr, ptr {cursor}")
        self.write(f"store ptr {self.get_word_pointer(call, self.load_word(call, 1))}, ptr {cursor}")
        kernel = self.emit_value(f"load ptr, ptr {call}")
        self.write(f"call void {kernel}(ptr {self.get_word_pointer(call, 2)}, ptr {context})")

    def load_context(self, word: KernelContext) -> str:
        return self.load_word("%context", int(word))

    def make_pointer(self, address: IntOperand, dtype: DType) -> Pointer:
        return Pointer(self, self.emit_value(f"inttoptr i64 {address} to ptr"), dtype)

    def load_operands(self, dtypes: Sequence[DType], scalar_count: int = 0) -> list[Pointer]:
        for k in range(scalar_count):
            address = self.emit_value(f"getelementptr i64, ptr %call, i64 {1 + 2 * len(dtypes) + k}")
            self.write(f"%n{k} = load i64, ptr {address}")
        pointers = []
        state = (
            self.make_pointer(self.load_context(KernelContext.STATE), INT64).offset_by(-CONTEXT_WORDS).name
        )
        for k, dtype in enumerate(dtypes):
            index = self.load_word("%call", 1 + 2 * k)
            bases = self.emit_value(
                f"select i1 {self.icmp('ult', index, CONTEXT_WORDS)}, ptr %context, ptr {state}"
            )
            base = self.load_word(bases, index)
            pointers.append(self.make_pointer(self.add(base, self.load_word("%call", 2 + 2 * k)), dtype))
        return pointers

    def partition_range(self, count: IntOperand, multiple: int) -> tuple[IntOperand, IntOperand]:
        """The current task's range within `count` items, aligned to `multiple`. It may be empty."""
        task = self.load_context(KernelContext.TASK_INDEX)
        task_count = self.load_context(KernelContext.TASK_COUNT)
        chunk_count = self.udiv(self.add(count, multiple - 1), multiple)
        start, end = (
            self.mul(self.udiv(self.mul(chunk_count, k), task_count), multiple)
            for k in (task, self.add(task, 1))
        )
        return start, self.smin(end, count)

    def make_lane_mask(self, limit: IntOperand, lanes: int, dtype: DType) -> Vector:
        """The mask of the first `limit` lanes, computed at the width of `dtype`, where it is cheapest."""
        index_dtype = np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
        limits = self.make_index_vector(self.smin(limit, lanes))
        limits = (limits if index_dtype == INT64 else limits.convert("trunc", index_dtype)).shuffle(
            [0] * lanes
        )
        lane_indices = ", ".join(f"{get_element_type(index_dtype)} {lane}" for lane in range(lanes))
        return limits.compare("gt", Vector(self, f"<{lane_indices}>", index_dtype, lanes))

    def get_tile_mask(self, dtype: DType) -> Pointer:
        """One integer as wide as `dtype` per sample of the tile: all ones if valid, zero for padding."""
        bits = np.dtype(f"u{dtype.itemsize}")
        text = r"\FF" * (MAX_TILE_SIZE * 8) + r"\00" * (MAX_TILE_SIZE * 8)
        self.declarations[f'@mask = private constant [{len(text) // 3} x i8] c"{text}", align 64'] = None
        boundary = Pointer(self, "@mask", bits).offset_by_bytes(MAX_TILE_SIZE * 8)
        return boundary.offset_by(self.load_context(KernelContext.SAMPLE_COUNT), -1)

    def fail_if(self, condition: str) -> None:
        """Fail the step's check if `condition` is true. The kernel continues."""
        with self.emit_if(condition):
            flag = self.make_pointer(self.load_context(KernelContext.FAILED), INT64)
            self.write(f"store atomic i64 1, ptr {flag.name} monotonic, align 8")

    def start_block(self, name: str) -> None:
        self.block = name
        self.write(f"{name}:")

    @contextmanager
    def emit_loop(
        self, start: IntOperand, end: IntOperand, step: int = 1, carried: list[Vector] | None = None
    ) -> Iterator[IntOperand]:
        """A do-while loop. The body replaces items of `carried`, which become phi nodes."""
        if isinstance(start, int) and isinstance(end, int) and end - start <= step:
            yield start
            return
        carried = carried or []
        label, entry_block, initial = f"loop{len(self.lines)}", self.block, list(carried)
        self.write(f"br label %{label}")
        self.start_block(label)
        first_phi = len(self.lines)
        index = self.emit_value("phi")
        carried[:] = [value.emit_result("phi") for value in initial]
        yield index
        next_index = self.emit_value(f"add nsw i64 {index}, {step}")
        self.lines[first_phi] += f" i64 [{start}, %{entry_block}], [{next_index}, %{self.block}]"
        for k, (first, last) in enumerate(zip(initial, carried, strict=True), first_phi + 1):
            self.lines[k] += f" {first.type} [{first.name}, %{entry_block}], [{last.name}, %{self.block}]"
        self.write(f"br i1 {self.icmp('slt', next_index, end)}, label %{label}, label %{label}.end")
        self.start_block(f"{label}.end")

    @contextmanager
    def emit_if(self, condition: str, carried: list[Vector] | None = None) -> Iterator[None]:
        """An `if`. Items of `carried` that the body replaces are merged with their old values by phis."""
        carried = carried or []
        label, entry_block, initial = f"if{len(self.lines)}", self.block, list(carried)
        self.write(f"br i1 {condition}, label %{label}, label %{label}.end")
        self.start_block(label)
        yield
        body_block = self.block
        self.write(f"br label %{label}.end")
        self.start_block(f"{label}.end")
        carried[:] = [
            old.emit_result(f"phi {old.type} [{old.name}, %{entry_block}], [{new.name}, %{body_block}]")
            for old, new in zip(initial, carried, strict=True)
        ]
