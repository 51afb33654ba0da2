"""Compiles kernels with numba into machine code that runs without it."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tenserve_engine.device import linker
from tenserve_engine.device.jit.pointers import NUMBA_TYPES
from tenserve_engine.device.jit.tracing import intrinsic_like
from tenserve_engine.device.routine import Job, Routine, struct_fields
from tenserve_engine.device.target import TARGET

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# No fast-math: masks hold infinities, and NaN must reach the caller.
_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}

_ENGINE = "tenserve_engine."

_sources: dict[str, Callable[..., None]] = {}


def inlined(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A numba helper that becomes part of each routine that calls it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Callable[_Parameters, _Result], numba.njit(**_OPTIONS, **options)(function))


def routine(function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """A numba function that other routines call, compiled once for the types in its annotations."""
    return _register(f"{function.__module__.removeprefix(_ENGINE)}.{function.__name__}", function)


def implements(
    declared: Routine,
) -> Callable[[Callable[_Parameters, None]], Callable[_Parameters, None]]:
    """Mark the numba function behind a `Routine`.

    It takes the job, the task's number, scratch memory and then the declared operands.
    """

    def register(function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
        _check_signature(function, declared)
        return _register(declared.name, function)

    return register


def _check_signature(function: Callable[..., None], declared: Routine) -> None:
    job, _, _, *operands = inspect.signature(function, eval_str=True).parameters.values()
    if job.annotation is not declared.job:
        raise TypeError(f"{declared.name} must take a {declared.job.__name__}")
    if [operand.name for operand in operands] != list(declared.operands):
        raise TypeError(f"{declared.name} must take the operands {list(declared.operands)}")
    for operand in operands:
        size = NUMBA_TYPES[operand.annotation].dtype.bitwidth // 8
        if any(dtype.itemsize != size for dtype in declared.operands[operand.name].dtypes):
            raise TypeError(f"{declared.name} reads {operand.name!r} in elements of the wrong size")


def _register(name: str, function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Keep a routine's source, and return what other routines call it by, through the linker."""
    _sources[name] = function
    signature = _signature(function)
    # numba links the inlined helpers that call this, though its copies never run.
    llvm.add_symbol(linker.symbol_of(name), 1)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kinds = [context.get_value_type(kind) for kind in signature.args]
        declared = ir.FunctionType(ir.VoidType(), kinds)
        callee = cgutils.get_or_insert_function(builder.module, declared, linker.symbol_of(name))
        builder.call(callee, values)
        return context.get_dummy_value()

    def declare(*_: Any) -> Any:
        return signature, emit

    return cast(Callable[_Parameters, None], intrinsic_like(function, declare))


def compile_routine(name: str) -> linker.Compiled:
    """Machine code that defines this routine alone, and that needs nothing of numba."""
    importlib.import_module(_ENGINE + name.rpartition(".")[0])
    module, entry = _optimized(name, _sources[name])
    module.get_function(entry).name = linker.symbol_of(name)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != linker.symbol_of(name):
            symbol.linkage = "internal"
    machine = linker.target_machine(TARGET)
    pipeline = llvm.create_new_module_pass_manager()
    pipeline.add_ipsccp_pass()
    pipeline.add_simplify_cfg_pass()
    pipeline.add_global_dead_code_eliminate_pass()
    pipeline.add_strip_dead_prototype_pass()
    pipeline.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    needed = [function.name for function in module.functions if function.is_declaration]
    return linker.Compiled.checked(name, needed, machine.emit_object(module))


def _optimized(name: str, source: Callable[..., None]) -> tuple[Any, str]:
    """numba's optimized LLVM module for a function, and the name of its C entry point.

    This is what `numba.cfunc` does, less the machine code that it would make for the host.
    """
    flags, signature = Flags(), _signature(source)
    flags.no_compile = flags.no_cpython_wrapper = True
    flags.error_model, flags.boundscheck, flags.nrt = "numpy", False, False
    with global_compiler_lock:
        context = cpu_target.target_context.with_aot_codegen(name, cpu_name=TARGET.cpu)
        library = context.codegen().create_library(name)
        result = compile_extra(
            cpu_target.typing_context, context, source, signature.args, signature.return_type,
            flags, locals={}, library=library,
        )  # fmt: skip
        library.finalize()
    return llvm.parse_assembly(library.get_llvm_str()), result.fndesc.llvm_cfunc_wrapper_name


def _signature(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return types.void(*(_numba_type(parameter.annotation) for parameter in parameters))


def _numba_type(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, Job):
        layout = [
            (name, {"type": NUMBA_TYPES[kind], "offset": 8 * index})
            for index, (name, kind) in enumerate(struct_fields(annotation).items())
        ]
        return types.Record(layout, 8 * len(layout), aligned=True)
    return NUMBA_TYPES[annotation]
