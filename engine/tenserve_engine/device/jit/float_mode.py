"""The calling thread's floating-point control register: MXCSR on x86, FPCR on Arm.

Arithmetic on subnormal floats can be a hundred times slower than on others, and both weights and
requests may hold them. With `FLUSH_SUBNORMALS` set, they are read and written as zero.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tenserve_engine.device.target import TARGET

_IS_X86, _IS_ARM = TARGET.has("sse2"), TARGET.has("neon")
_DENORMALS_ARE_ZERO, _FLUSH_TO_ZERO, _ARM_FLUSH_TO_ZERO = 1 << 6, 1 << 15, 1 << 24
FLUSH_SUBNORMALS = _DENORMALS_ARE_ZERO | _FLUSH_TO_ZERO if _IS_X86 else _ARM_FLUSH_TO_ZERO

_VOID, _INT32, _INT64 = ir.VoidType(), ir.IntType(32), ir.IntType(64)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _declare_read(_: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        if _IS_X86:
            cell = cgutils.alloca_once(builder, _INT32)
            _call(builder, "llvm.x86.sse.stmxcsr", _VOID, cell)
            return builder.zext(builder.load(cell), _INT64)
        return _call(builder, "llvm.aarch64.get.fpcr", _INT64) if _IS_ARM else _INT64(0)

    return types.int64(), emit


def _declare_write(_: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if _IS_X86:
            cell = cgutils.alloca_once_value(builder, builder.trunc(values[0], _INT32))
            _call(builder, "llvm.x86.sse.ldmxcsr", _VOID, cell)
        elif _IS_ARM:
            _call(builder, "llvm.aarch64.set.fpcr", _VOID, values[0])
        return context.get_dummy_value()

    return types.void(types.int64), emit


float_mode: Callable[[], int] = intrinsic(_declare_read)
set_float_mode: Callable[[int], None] = intrinsic(_declare_write)
