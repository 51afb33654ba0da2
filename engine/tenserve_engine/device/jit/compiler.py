"""Compiles kernels with numba into machine code that runs without it."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ParamSpec, TypeVar, cast

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tenserve_engine.device import linker
from tenserve_engine.device.jit.pointers import NUMBA_TYPES
from tenserve_engine.device.jit.tracing import intrinsic_like
from tenserve_engine.device.routine import Job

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
    """A numba function compiled once, on its own, for the types in its annotations.

    Planning launches one by its dotted path, if it takes a job, a task's number,
    scratch memory and then operands. Other routines call it through the linker.
    """
    name = f"{function.__module__.removeprefix(_ENGINE)}.{function.__name__}"
    _sources[name] = function
    signature = _signature(function)
    # numba links what it compiles, though only the linker's copy ever runs.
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
    importlib.import_module(_ENGINE + name.rpartition(".")[0])
    source = _sources[name]
    callback = numba.cfunc(_signature(source), **_OPTIONS)(source)
    module = llvm.parse_assembly(callback.inspect_llvm())
    module.get_function(callback.native_name).name = linker.symbol_of(name)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != linker.symbol_of(name):
            symbol.linkage = "internal"
    machine = linker.target_machine()
    pipeline = llvm.create_new_module_pass_manager()
    pipeline.add_ipsccp_pass()
    pipeline.add_simplify_cfg_pass()
    pipeline.add_global_dead_code_eliminate_pass()
    pipeline.add_strip_dead_prototype_pass()
    pipeline.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    needed = [function.name for function in module.functions if function.is_declaration]
    return linker.Compiled.checked(name, needed, machine.emit_object(module))


def _signature(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return types.void(*(_numba_type(parameter.annotation) for parameter in parameters))


def _numba_type(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, Job):
        layout = [
            (field.name, {"type": NUMBA_TYPES[field.type], "offset": 8 * index})
            for index, field in enumerate(fields(annotation))
        ]
        return types.Record(layout, 8 * len(layout), aligned=True)
    return NUMBA_TYPES[annotation]
