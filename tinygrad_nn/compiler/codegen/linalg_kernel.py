"""Gaussian elimination of small matrices: linear systems, determinants and Cholesky factors.

Like NumPy, it computes in float64 for either dtype. A row of the matrix is one vector, however long.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...autograd.core import Primitive
from ...ops import solvers
from ..memory import PAGE_BYTES, DType, KernelContext
from . import math_functions
from .elementwise import emit_cast
from .ir_builder import FLOAT64, INT64, IntOperand, IRBuilder, Pointer, Vector, concatenate_vectors

LINALG_PRIMITIVES = (solvers.solve, solvers.det, solvers.slogdet, solvers.cofactors, solvers.cholesky)

_MAX_UNROLLED_ORDER = 4  # up to this order there are no loops over rows, and the rows stay in registers
_BLOCK_COLUMNS = 4  # the number of right-hand sides that are solved together
# A Cholesky pivot below this fraction of its diagonal element may be a rounding error, so LAPACK decides.
_MIN_PIVOT_FRACTION = 1e-13

type _Columns = list[IntOperand]
type _Rows = _MemoryRows | _RegisterRows


class LinalgKernel(NamedTuple):
    """Operands: the stacks of matrices `a` and `b`, the row-major result, and a workspace for each task.

    Only `solve` reads `b`. The count is the stack's length, which tasks partition. The scalar arguments are
    the three strides of `a`, those of `b`, the result's size for one matrix, and the column count of `b`.
    """

    primitive: Primitive
    dtype: DType
    order: int
    is_partitioned: bool

    @property
    def lanes(self) -> int:
        return 1 << (self.order - 1).bit_length()

    @property
    def workspace_size(self) -> int:
        """In elements. The padding prevents false sharing between tasks."""
        return (
            self.lanes + self.order + 1 + _BLOCK_COLUMNS
        ) * self.order + self.is_partitioned * PAGE_BYTES // 8

    def emit(self, builder: IRBuilder) -> None:
        a, b, result, workspace = builder.load_operands([self.dtype] * 3 + [FLOAT64], 8)
        indices: Iterable[IntOperand] = [0]
        if self.is_partitioned:
            indices = _emit_range(builder, *builder.partition_range(builder.load_word("%call", 0), 1))
            workspace = workspace.offset_by(
                builder.load_context(KernelContext.TASK_INDEX), self.workspace_size
            )
        for index in indices:
            elimination = _Elimination(self, _Matrix(a.offset_by(index, "%n0"), "%n1", "%n2"), workspace)
            result = result.offset_by(index, "%n6")
            if self.primitive is solvers.solve:
                right_sides = _Matrix(b.offset_by(index, "%n3"), "%n4", "%n5")
                elimination.emit_solve(right_sides, _Matrix(result, "%n7", 1), "%n7")
            elif self.primitive is solvers.cholesky:
                elimination.emit_cholesky(_Matrix(result, self.order, 1))
            elif self.primitive is solvers.cofactors:
                elimination.emit_cofactors(_Matrix(result, 1, self.order))
            elif self.primitive is solvers.det:
                result.store(emit_cast(elimination.emit_det(), self.dtype))
            else:
                result.store(emit_cast(concatenate_vectors([*elimination.emit_slogdet()]), self.dtype))


class _Matrix(NamedTuple):
    pointer: Pointer
    row_stride: IntOperand
    column_stride: IntOperand

    def get_row_address(self, row: IntOperand) -> Pointer:
        return self.pointer.offset_by(row, self.row_stride)

    def transpose(self) -> _Matrix:
        return _Matrix(self.pointer, self.column_stride, self.row_stride)

    def gather(self, row: IntOperand, columns: _Columns) -> Vector:
        start = self.get_row_address(row)
        elements = [start.offset_by(column, self.column_stride).load(1) for column in columns]
        return emit_cast(concatenate_vectors(elements), FLOAT64)

    def scatter(self, row: IntOperand, columns: _Columns, values: Vector) -> None:
        start, values = self.get_row_address(row), emit_cast(values, self.pointer.dtype)
        for lane, column in enumerate(columns):
            start.offset_by(column, self.column_stride).store(values.shuffle([lane]))


class _MemoryRows(NamedTuple):
    """An array of vectors in the workspace, which loops can index."""

    pointer: Pointer
    lanes: int

    def load(self, row: IntOperand) -> Vector:
        return self.pointer.offset_by(row, self.lanes).load(self.lanes)

    def load_element(self, row: IntOperand, column: IntOperand) -> Vector:
        return self.pointer.offset_by(row, self.lanes).offset_by(column).load(1)

    def store(self, row: IntOperand, values: Vector) -> None:
        self.pointer.offset_by(row, self.lanes).store(values)

    def swap(self, row: IntOperand, pivot_row: Vector) -> Vector:
        """Swap `row` with `pivot_row`, which is not an earlier one. Returns the new value of `row`."""
        index = pivot_row.extract_lane(0)
        pivot_values = self.load(index)
        self.store(index, self.load(row))
        self.store(row, pivot_values)
        return pivot_values


class _RegisterRows(dict[Any, Vector]):
    """`_MemoryRows` for unrolled code, whose indices are constants."""

    load, store = dict.__getitem__, dict.__setitem__

    def load_element(self, row: IntOperand, column: Any) -> Vector:
        return self[row].shuffle([column])

    def swap(self, row: Any, pivot_row: Vector) -> Vector:
        original = self[row]
        indices = pivot_row.shuffle([0] * original.lanes)
        for other in range(row + 1, len(self)):
            is_pivot = indices.compare("eq", other)
            self[row], self[other] = (
                is_pivot.select(self[other], self[row]),
                is_pivot.select(original, self[other]),
            )
        return self[row]


def _emit_range(
    builder: IRBuilder, start: IntOperand, end: IntOperand, carried: list[Vector] | None = None
) -> Iterator[IntOperand]:
    """Yields once, inside a loop that may have no iterations."""
    with (
        builder.emit_if(builder.icmp("slt", start, end), carried),
        builder.emit_loop(start, end, 1, carried) as index,
    ):
        yield index


def _subtract_multiple(rows: _Rows, row: IntOperand, factor: Vector, values: Vector) -> None:
    rows.store(row, rows.load(row) - factor.shuffle([0] * values.lanes) * values)


class _Elimination:
    """Emits the factorisation of `a` on construction. The `emit_` methods compute results from it.

    Step k swaps row k with row `pivot_rows[k]`, and subtracts `multipliers[k, i]` times row k from each
    later row i. That leaves U in the upper triangle of `upper`.
    """

    def __init__(self, kernel: LinalgKernel, a: _Matrix, workspace: Pointer) -> None:
        builder, order, lanes = workspace.builder, kernel.order, kernel.lanes
        self.builder, self.order, self.lanes, self.workspace = builder, order, lanes, workspace
        is_symmetric = kernel.primitive is solvers.cholesky
        self.a = a.transpose() if is_symmetric else a  # only its lower triangle counts
        self.upper, self.multipliers = self._allocate_rows(order, lanes), self._allocate_rows(order**2, 1)
        self.pivot_rows = self._allocate_rows(order, 1, INT64)
        self.block = self._allocate_rows(order, _BLOCK_COLUMNS)

        self.column_norms = self._copy_matrix()
        one = builder.make_constant(1, FLOAT64, 1)
        sign = [one]
        for k in self._iterate(0, order, sign):
            if is_symmetric:
                pivot, row = self.upper.load_element(k, k), self.upper.load(k)
            else:
                pivot, pivot_row = self._find_pivot(k)
                self.pivot_rows.store(k, pivot_row)
                row = self.upper.swap(k, pivot_row)
                sign[0] = pivot_row.compare("eq", builder.make_index_vector(k)).select(sign[0], -sign[0])
            for i in self._iterate(builder.add(k, 1), order):
                multiplier = self.upper.load_element(*((k, i) if is_symmetric else (i, k))) / pivot
                self.multipliers.store(self._flatten_index(k, i), multiplier)
                _subtract_multiple(self.upper, i, multiplier, row)
        self.permutation_sign = sign[0]
        self.pivots = concatenate_vectors(
            [self.upper.load_element(k, k) if k < order else one for k in range(lanes)]
        )
        self.is_singular = self.pivots.compare("eq", 0).any()

    def _allocate_rows(self, row_count: int, lanes: int, dtype: DType = FLOAT64) -> _Rows:
        if self.order <= _MAX_UNROLLED_ORDER:
            return _RegisterRows()
        pointer, self.workspace = self.workspace, self.workspace.offset_by(row_count * lanes)
        return _MemoryRows(pointer._replace(dtype=dtype), lanes)

    def _iterate(self, start: Any, end: Any, carried: list[Vector] | None = None) -> Iterable[IntOperand]:
        is_unrolled = self.order <= _MAX_UNROLLED_ORDER
        return range(start, end) if is_unrolled else _emit_range(self.builder, start, end, carried)

    def _flatten_index(self, k: IntOperand, i: IntOperand) -> IntOperand:
        return self.builder.add(self.builder.mul(k, self.order), i)

    def _copy_matrix(self) -> Vector:
        """Copy `a` to `upper`, whose padding repeats the last column. Returns the columns' 1-norms."""
        norms = [self.builder.make_constant(0, FLOAT64, self.lanes)]
        for i in self._iterate(0, self.order, norms):
            row = self.a.gather(i, [min(j, self.order - 1) for j in range(self.lanes)])
            self.upper.store(i, row)
            norms[0] += row.call_intrinsic("fabs")
        return self.builder.make_lane_mask(self.order, self.lanes, FLOAT64).select(norms[0], 1)

    def _find_pivot(self, k: IntOperand) -> list[Vector]:
        """Partial pivoting: the element of largest magnitude in column `k` from row `k` on, and its row."""
        best = [self.upper.load_element(k, k), self.builder.make_index_vector(k)]
        for i in self._iterate(self.builder.add(k, 1), self.order, best):
            candidate = self.upper.load_element(i, k)
            is_larger = candidate.call_intrinsic("fabs").compare("gt", best[0].call_intrinsic("fabs"))
            best[0] = is_larger.select(candidate, best[0])
            best[1] = is_larger.select(self.builder.make_index_vector(i), best[1])
        return best

    def _emit_substitution(
        self,
        column_count: IntOperand,
        load: Callable[[IntOperand, _Columns], Vector],
        store: Callable[[IntOperand, _Columns, Vector], None],
        carried: list[Vector] | None = None,
    ) -> None:
        """Solve for the right-hand sides `load(row, columns)`, and pass the solution's rows to `store`."""
        builder, block, order = self.builder, self.block, self.order
        with builder.emit_loop(0, column_count, _BLOCK_COLUMNS, carried) as first:
            last = builder.sub(column_count, 1)  # padding lanes repeat this column
            columns = [builder.smin(builder.add(first, lane), last) for lane in range(_BLOCK_COLUMNS)]
            for i in self._iterate(0, order):
                block.store(i, load(i, columns))
            for k in self._iterate(0, order - 1):
                values = block.swap(k, self.pivot_rows.load(k))
                for i in self._iterate(builder.add(k, 1), order):
                    _subtract_multiple(block, i, self.multipliers.load(self._flatten_index(k, i)), values)
            for step in self._iterate(0, order, carried):
                k = builder.sub(order - 1, step)
                values = block.load(k) / self.upper.load_element(k, k).shuffle([0] * _BLOCK_COLUMNS)
                store(k, columns, values)
                for i in self._iterate(0, k):
                    _subtract_multiple(block, i, self.upper.load_element(i, k), values)

    def _load_identity(self, row: IntOperand, columns: _Columns) -> Vector:
        offsets = [self.builder.make_index_vector(self.builder.sub(row, column)) for column in columns]
        return emit_cast(concatenate_vectors(offsets).compare("eq", 0), FLOAT64)

    def _check_condition(self, max_condition: float) -> None:
        """Fail where `solvers.solve` raises: at a zero pivot, or if `a` is finite and ‖a ∘ a⁻ᵀ‖ is large."""
        builder = self.builder
        builder.fail_if(self.is_singular)
        # By Hadamard's inequality, ‖a ∘ a⁻ᵀ‖ <= √n ∏ ‖column‖ / |det a|, which mostly avoids the inverse.
        bound = (self.column_norms / self.pivots.call_intrinsic("fabs")).reduce_lanes(operator.mul)
        with builder.emit_if((~bound.compare("lt", max_condition / math.sqrt(self.order))).any()):
            squares = [builder.make_constant(0, FLOAT64, _BLOCK_COLUMNS)]

            def add_squares(row: IntOperand, columns: _Columns, values: Vector) -> None:
                terms = values * self.a.transpose().gather(row, columns)
                is_valid = builder.make_lane_mask(builder.sub(self.order, columns[0]), terms.lanes, FLOAT64)
                squares[0] += is_valid.select(terms * terms, 0)

            self._emit_substitution(self.order, self._load_identity, add_squares, squares)
            is_ill_conditioned = ~squares[0].reduce_lanes(operator.add).compare("lt", max_condition**2)
            is_finite = self.column_norms.compare("lt", np.inf).reduce_lanes(operator.and_)
            builder.fail_if((is_ill_conditioned & is_finite).any())

    def emit_solve(self, b: _Matrix, result: _Matrix, column_count: IntOperand) -> None:
        self._check_condition(solvers.MAX_CONDITION[result.pointer.dtype.name])
        self._emit_substitution(column_count, b.gather, result.scatter)

    def emit_slogdet(self) -> tuple[Vector, Vector]:
        signs = self.pivots.compare("lt", 0).select(self.pivots.coerce(-1), 1)
        sign = self.permutation_sign * signs.reduce_lanes(operator.mul)
        logarithm = math_functions.log(self.pivots.call_intrinsic("fabs")).reduce_lanes(operator.add)
        return (
            sign.coerce(0).select_uniform(self.is_singular, sign),
            sign.coerce(-np.inf).select_uniform(self.is_singular, logarithm),
        )

    def emit_det(self) -> Vector:
        """As in NumPy, logarithms prevent a partial product from overflowing."""
        sign, logarithm = self.emit_slogdet()
        return sign * math_functions.exp(logarithm)

    def emit_cofactors(self, transposed_result: _Matrix) -> None:
        """det(a) a⁻ᵀ. For a singular matrix the step fails, and NumPy uses the SVD."""
        self._check_condition(solvers.MAX_CONDITION[FLOAT64.name])
        det = self.emit_det().shuffle([0] * _BLOCK_COLUMNS)
        self._emit_substitution(
            self.order,
            self._load_identity,
            lambda row, columns, values: transposed_result.scatter(row, columns, det * values),
        )

    def emit_cholesky(self, result: _Matrix) -> None:
        """Without pivoting, U = D Lᵀ, where D is the diagonal of the Cholesky factor L."""
        builder = self.builder
        for k in self._iterate(0, self.order):
            pivot = self.upper.load_element(k, k)
            threshold = self.a.gather(k, [k]).call_intrinsic("fabs") * _MIN_PIVOT_FRACTION
            builder.fail_if(pivot.compare("le", threshold).any())
            root = pivot.call_intrinsic("sqrt")
            result.scatter(k, [k], root)
            for i in self._iterate(builder.add(k, 1), self.order):
                result.scatter(i, [k], self.upper.load_element(k, i) / root)
                result.scatter(k, [i], root.coerce(0))
