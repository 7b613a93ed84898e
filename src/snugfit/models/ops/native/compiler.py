"""The JIT compiler from the kernels' language to machine code that runs on torch's threads."""

import ctypes
import inspect
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from llvmlite import binding as llvm
from torch import Tensor

from snugfit.models.ops.native.language import (
    FLOAT,
    INT,
    POINTER,
    Body,
    Value,
    as_kind,
    bodies,
    call,
    definitions,
    emit,
    repeat,
)

_KINDS = {"q": INT, "f4x": FLOAT, "P": POINTER}  # by how `struct` packs each into 8 bytes
_ATTRIBUTES = 'noinline "probe-stack"="inline-asm"'  # a large frame must not skip the guard page
_COMPILING = threading.Lock()

# Threads of our own would compete with torch's, which spin for a while after each operation.
_in_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_in_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
_in_parallel.restype = None


def kernel(work: Callable[..., None]) -> Callable[..., None]:
    """Turn `work(task, thread, *arguments)` into a parallel function of (tasks, *arguments).

    The arguments are ints, floats and tensors, whose bounds the caller vouches for. Each thread
    takes the next task as it finishes one, so tasks must not write to the same place.
    """

    @wraps(work)
    def launch(tasks: int, *arguments: Any) -> None:
        codes = tuple({int: "q", float: "f4x"}.get(type(x), "P") for x in arguments)
        with _COMPILING:
            _, address = _compiled(work, codes)
        values = (x.data_ptr() if isinstance(x, Tensor) else x for x in arguments)
        shared = struct.pack("qqq" + "".join(codes), 0, 0, tasks, *values)
        _in_parallel(address, ctypes.create_string_buffer(shared), torch.get_num_threads(), 0)

    return launch


def routine(work: Callable[..., None]) -> Callable[..., None]:
    """Compile a function once for all its calls in a kernel. Keyword arguments are constants."""

    @wraps(work)
    def invoke(*arguments: Value | int, **constants: int) -> None:
        name = ".".join([work.__name__, *map(str, constants.values())])
        values = [x if isinstance(x, Value) else as_kind(x, INT) for x in arguments]
        if name not in definitions:
            names = inspect.signature(work).parameters
            parameters = [Value(x.kind, f"%{n}") for x, n in zip(values, names, strict=False)]
            with _function(name, *parameters):
                work(*parameters, **constants)
        call("void", name, *values)

    return invoke


@contextmanager
def _function(name: str, *parameters: Value) -> Iterator[None]:
    bodies.append(body := Body())
    try:
        yield
    finally:
        bodies.pop()
    head = f"define void @{name}({', '.join(map(str, parameters))}) {_ATTRIBUTES}"
    definitions[name] = "\n".join([head, "{", *body.slots, *body.lines, "ret void }"])


@cache
def _compiled(work: Callable[..., None], codes: tuple[str, ...]) -> tuple[Any, int]:
    """Compile a kernel, and return the engine that owns its machine code, and its address."""
    definitions.clear()
    with _function("kernel", shared := Value(POINTER, "%shared")):
        places = (shared + 2 * n for n in range(2, len(codes) + 3))
        tasks, *arguments = (p.load(_KINDS[c]) for p, c in zip(places, ("q", *codes), strict=True))
        thread = _take_number(shared)
        for task in repeat(lambda: _take_number(shared + 2), tasks):
            work(task, thread, *arguments)

    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(*host, jit=True)
    module = llvm.parse_assembly("\n".join(definitions.values()))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, engine.get_function_address("kernel")


def _take_number(counter: Value) -> Value:
    return emit(INT, f"atomicrmw add {counter}, i64 1 monotonic")
