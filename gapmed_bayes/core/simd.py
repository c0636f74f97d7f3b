"""A numba SIMD type of `WIDTH` floats, so that code in scalar form processes that many subjects at once.

numba does not vectorise `exp`, nor loops that access many arrays. This type forces LLVM to emit vector code.

It supports +, −, *, /, comparisons (1 or 0 in each lane), `min`, `max` and the functions here, but not powers.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gapmed_bayes.core.jit import jit_allocating, jit_inline

WIDTH = 16
_CACHE_LINE_BYTES = 64
_FLOAT_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGER_VECTOR = ir.VectorType(ir.IntType(64), WIDTH)


class SimdVector(types.Type):
    """The numba type of a vector of `WIDTH` floats."""

    def __init__(self) -> None:
        super().__init__(name="SimdVector")


_SIMD_VECTOR = SimdVector()
register_model(SimdVector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR))


def _emit_broadcast(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Emit code that copies a scalar `value` to every lane. A vector is returned unchanged."""
    if numba_type == _SIMD_VECTOR:
        return value
    first = builder.insert_element(
        _FLOAT_VECTOR(None), context.cast(builder, value, numba_type, types.float64), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _register_binary(function: Callable, emit: Callable) -> None:
    """Register the binary `function` for vectors. Scalar arguments are broadcast."""

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder, *(_emit_broadcast(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        )

    type_callable(function)(lambda _: lambda x, y=None: _SIMD_VECTOR if _SIMD_VECTOR in (x, y) else None)
    for signature in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *signature)(lower_call)


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    declared = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(declared, values, fastmath=flags)


def _make_comparison(relation: str) -> Callable:
    """Return the emitter of a comparison that gives 1 or 0 in each lane."""
    return lambda builder, x, y: builder.select(
        builder.fcmp_ordered(relation, x, y), _FLOAT_VECTOR(1.0), _FLOAT_VECTOR(0.0)
    )


_BINARY_EMITTERS: dict[tuple[Callable, ...], Callable] = {
    (operator.add, operator.iadd): lambda builder, x, y: builder.fadd(x, y),
    (operator.sub, operator.isub): lambda builder, x, y: builder.fsub(x, y),
    (operator.mul, operator.imul): lambda builder, x, y: builder.fmul(x, y),
    (operator.truediv,): lambda builder, x, y: builder.fdiv(x, y),
    (operator.lt,): _make_comparison("<"),
    (operator.le,): _make_comparison("<="),
    (operator.eq,): _make_comparison("=="),
    (operator.ge,): _make_comparison(">="),
    (operator.gt,): _make_comparison(">"),
    (min,): lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), y, x),
    (max,): lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x),
}
for _functions, _emit in _BINARY_EMITTERS.items():
    for _function in _functions:
        _register_binary(_function, _emit)


type_callable(operator.neg)(lambda _: lambda x: _SIMD_VECTOR if x == _SIMD_VECTOR else None)
lower_builtin(operator.neg, SimdVector)(lambda context, builder, signature, values: builder.fneg(values[0]))


def _make_unary(emit: Callable, return_type: Any = _SIMD_VECTOR) -> Any:
    """Return a numba intrinsic that applies `emit` to its argument, which is broadcast if it is a scalar."""

    @intrinsic
    def function(_: Any, x: Any) -> Any:
        return return_type(x), lambda context, builder, _, values: emit(
            builder, _emit_broadcast(context, builder, values[0], x)
        )

    return function


def _emit_row_pointer(context: Any, builder: Any, numba_types: Any, values: Any) -> Any:
    """Emit a pointer to a row. `values` holds the array and the row's index or tuple of indices."""
    array = context.make_array(numba_types[0])(context, builder, values[0])
    row = values[1]
    if isinstance(numba_types[1], types.BaseTuple):
        row = context.get_constant(types.intp, 0)
        for axis, numba_type in enumerate(numba_types[1]):
            index = context.cast(builder, builder.extract_value(values[1], axis), numba_type, types.intp)
            row = builder.add(builder.mul(row, builder.extract_value(array.shape, axis)), index)
    return builder.gep(builder.bitcast(array.data, _FLOAT_VECTOR.as_pointer()), [row])


def _get_index_type(row: Any) -> Any:
    return types.unliteral(row) if isinstance(row, types.BaseTuple) else types.intp


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Load a row of a C-ordered float array whose last axis has `WIDTH` entries. `row` is a flat index or a tuple."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, signature.args, values), align=8)

    return _SIMD_VECTOR(array, _get_index_type(row)), emit


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Store `vector` in a row of `array`, indexed as in `load`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(
            _emit_broadcast(context, builder, values[2], vector),
            _emit_row_pointer(context, builder, signature.args, values),
            align=8,
        )

    return types.void(array, _get_index_type(row), vector), emit


@intrinsic
def add(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Add `vector` to a row of `array` in place, indexed as in `load`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _emit_row_pointer(context, builder, signature.args, values)
        increment = _emit_broadcast(context, builder, values[2], vector)
        builder.store(builder.fadd(builder.load(pointer, align=8), increment), pointer, align=8)

    return types.void(array, _get_index_type(row), vector), emit


def _iter_lane_pointers(
    context: Any, builder: Any, numba_type: Any, array: Any, indices: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield each lane and a pointer to its element: array[index] in one dimension, or array[index, lane] in two."""
    data = context.make_array(numba_type)(context, builder, array).data
    integer_indices = builder.fptosi(indices, ir.VectorType(ir.IntType(32), WIDTH))
    for lane in map(ir.IntType(32), range(WIDTH)):
        index = builder.extract_element(integer_indices, lane)
        if numba_type.ndim == 2:
            index = builder.add(builder.mul(index, ir.IntType(32)(WIDTH)), lane)
        yield lane, builder.gep(data, [index])


@intrinsic
def gather_elements(_: Any, vector: Any, indices: Any) -> Any:
    """Return vector[index] for the index in each lane."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = _FLOAT_VECTOR(None)
        for lane, pointer in _iter_lane_pointers(context, builder, vector, *values):
            result = builder.insert_element(result, builder.load(pointer), lane)
        return result

    return _SIMD_VECTOR(vector, indices), emit


def _emit_field_pointer(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    return builder.bitcast(context.make_array(numba_type)(context, builder, value).data, _FLOAT_VECTOR.as_pointer())


@intrinsic
def get(_: Any, field: Any) -> Any:
    """Load the vector in a field of a record. See `make_record_dtype`."""
    return _SIMD_VECTOR(field), lambda context, builder, _, values: builder.load(
        _emit_field_pointer(context, builder, field, values[0]), align=8
    )


@intrinsic
def put(_: Any, field: Any, vector: Any) -> Any:
    """Store `vector` in a field of a record."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(
            _emit_broadcast(context, builder, values[1], vector),
            _emit_field_pointer(context, builder, field, values[0]),
            align=8,
        )

    return types.void(field, vector), emit


@intrinsic
def where(_: Any, condition: Any, x: Any, y: Any) -> Any:
    """Return `x` in the lanes where `condition` is nonzero, and `y` in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags, if_true, if_false = (
            _emit_broadcast(context, builder, *pair) for pair in zip(values, signature.args, strict=True)
        )
        return builder.select(builder.fcmp_ordered("!=", flags, _FLOAT_VECTOR(0.0)), if_true, if_false)

    return _SIMD_VECTOR(condition, x, y), emit


def _emit_any(builder: Any, x: Any) -> Any:
    bits = ir.IntType(WIDTH)
    return builder.icmp_unsigned(
        "!=", builder.bitcast(builder.fcmp_ordered("!=", x, _FLOAT_VECTOR(0.0)), bits), bits(0)
    )


def _emit_sum(builder: Any, x: Any) -> Any:
    return _call_llvm_intrinsic(
        builder, "vector.reduce.fadd", ir.DoubleType(), ir.DoubleType()(0.0), x, flags=("reassoc",)
    )


def _emit_exponent(builder: Any, x: Any) -> Any:
    """Emit the biased binary exponent of `x`, plus 2^52."""
    bits = builder.lshr(builder.bitcast(x, _INTEGER_VECTOR), _INTEGER_VECTOR(52))
    return builder.bitcast(builder.or_(bits, _INTEGER_VECTOR(0x4330000000000000)), _FLOAT_VECTOR)


broadcast = _make_unary(lambda builder, x: x)
sqrt = _make_unary(lambda builder, x: _call_llvm_intrinsic(builder, "sqrt", _FLOAT_VECTOR, x))
floor = _make_unary(lambda builder, x: _call_llvm_intrinsic(builder, "floor", _FLOAT_VECTOR, x))
reduce_max = _make_unary(
    lambda b, x: _call_llvm_intrinsic(b, "vector.reduce.fmax", ir.DoubleType(), x, flags=("nnan",)), types.float64
)
reduce_sum = _make_unary(_emit_sum, types.float64)
reduce_any = _make_unary(_emit_any, types.boolean)
_shift_low_bits_to_exponent = _make_unary(
    lambda b, x: b.bitcast(b.shl(b.bitcast(x, _INTEGER_VECTOR), _INTEGER_VECTOR(52)), _FLOAT_VECTOR)
)
_shift_exponent_to_low_bits = _make_unary(_emit_exponent)

# Adding this rounds a float to an integer and leaves its biased exponent in the low bits.
_ROUNDING_OFFSET = 2.0**52 + 1023
_LOG_2 = 0.6931471805599453


@jit_inline
def sum_row(array: Any, row: int) -> float:
    """Return the sum over the lanes of a row of a two-dimensional array."""
    result = 0.0
    for lane in range(WIDTH):
        result += array[row, lane]
    return result


@jit_allocating
def allocate_zeros(row_count: int) -> np.ndarray:
    return np.zeros((row_count, WIDTH))


def make_record_dtype(**fields: type) -> np.dtype:
    """Return a record dtype with `WIDTH` numbers in each field. Kernels access float fields with `get` and `put`."""
    return np.dtype([(name, field_type, (WIDTH,)) for name, field_type in fields.items()], align=True)


def make_scalar_dtype(**fields: type) -> np.dtype:
    """Return a record dtype with one number in each field."""
    return np.dtype(list(fields.items()), align=True)


def allocate_aligned(*shape: int, dtype: np.dtype | None = None) -> np.ndarray:
    """Return zeros with shape (*shape, WIDTH), or with `shape` and the record `dtype` if one is given.

    The array starts on a cache line, which makes loads and stores faster.
    """
    item_dtype, shape = (np.dtype(float), (*shape, WIDTH)) if dtype is None else (dtype, shape)
    byte_count = math.prod(shape) * item_dtype.itemsize
    memory = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(item_dtype).reshape(shape)


def pack_blocks(array: np.ndarray) -> np.ndarray:
    """Rearrange `array` from (n, ...) to (blocks, ..., WIDTH), padded with zeros."""
    padded = np.zeros((-(-len(array) // WIDTH) * WIDTH, *array.shape[1:]))
    padded[: len(array)] = array
    return np.ascontiguousarray(np.moveaxis(padded.reshape(len(padded) // WIDTH, WIDTH, *array.shape[1:]), 1, -1))


@jit_inline
def exp(x: Any) -> Any:
    """Return exp(x), with a relative error below 3e-10 and exact to rounding near 0. It saturates at exp(±600)."""
    x = min(max(x, -600.0), 600.0)
    rounded = x * (1 / _LOG_2) + _ROUNDING_OFFSET
    r = x - (rounded - _ROUNDING_OFFSET) * _LOG_2
    high = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320))))
    return (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * high)))) * _shift_low_bits_to_exponent(rounded)


@jit_inline
def log(x: Any) -> Any:
    """Return log(x) for positive x, with an absolute error below 1e-12."""
    k = _shift_exponent_to_low_bits(x * 2**0.5) - _ROUNDING_OFFSET
    power = _shift_low_bits_to_exponent(k + _ROUNDING_OFFSET)
    z = (x - power) / (x + power)
    y = z * z
    series = 1.0 + y * (1 / 3 + y * (1 / 5 + y * (1 / 7 + y * (1 / 9 + y * (1 / 11 + y * (1 / 13))))))
    return k * _LOG_2 + 2.0 * z * series
