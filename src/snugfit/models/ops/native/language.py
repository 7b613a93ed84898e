"""The kernels' embedded language: Python that emits LLVM IR as it runs.

A `Value` stands for what will be in a register. `loop` and `when` become the kernel's control
flow, while Python's own `for` and `if` are unrolled or decided on the spot.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
INT, FLOAT, POINTER = "i64", "float", "ptr"
FLOATS, BITS, MASK = (f"<{LANES} x {kind}>" for kind in ("float", "i32", "i1"))


@dataclass
class Body:
    """The body of an LLVM function that is being emitted."""

    slots: list[str] = field(default_factory=list)  # its stack, which LLVM wants declared first
    lines: list[str] = field(default_factory=list)


bodies: list[Body] = []  # the innermost last
definitions: dict[str, str] = {}  # of the functions that the module needs, by name
_numbers = count()


def write(*lines: str) -> None:
    bodies[-1].lines.extend(lines)


def emit(kind: str, instruction: str) -> Value:
    write(f"{(name := f'%v{next(_numbers)}')} = {instruction}")
    return Value(kind, name)


def call(kind: str, function: str, *arguments: Value, flags: str = "") -> Value:
    signature = ", ".join(argument.kind for argument in arguments)
    definitions.setdefault(function, f"declare {kind} @{function}({signature})")
    instruction = f"call {flags} {kind} @{function}({', '.join(map(str, arguments))})"
    if kind != "void":
        return emit(kind, instruction)
    write(instruction)
    return Value(kind, "")


def as_kind(x: Any, kind: str) -> Value:
    """Convert x to an LLVM type. A number becomes a constant, and a scalar fills every lane."""
    if isinstance(x, Value) and x.kind == kind:
        return x
    if kind in (FLOATS, BITS):
        one = as_kind(x, FLOAT if kind == FLOATS else "i32")
        return shuffle(emit(kind, f"insertelement {kind} poison, {one}, i32 0"), [0] * LANES)
    if isinstance(x, Value):
        return emit(kind, f"{'sitofp' if kind == FLOAT else 'trunc'} {x} to {kind}")
    if kind == FLOAT:  # written as the bits of a double that a float can hold
        return Value(kind, "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", x))).hex())
    return Value(kind, str(x - (x >> 31 << 32) if kind == "i32" and x > 0 else x))


def _alike(a: Any, b: Any) -> tuple[Value, Value]:
    kinds = {x.kind for x in (a, b) if isinstance(x, Value)}
    kind = next(kind for kind in (FLOATS, BITS, FLOAT, POINTER, INT) if kind in kinds)
    return as_kind(a, kind), as_kind(b, kind)


def _operator(integers: str, floats: str = "", reflected: bool = False) -> Callable[..., Value]:
    def apply(a: Value, b: Any) -> Value:
        if a.kind == POINTER and integers == "add":
            return emit(POINTER, f"getelementptr float, {a}, {as_kind(b, INT)}")
        a, b = _alike(b, a) if reflected else _alike(a, b)
        kind = (MASK if a.kind in (FLOATS, BITS) else "i1") if "cmp" in integers else a.kind
        return emit(kind, f"{floats if FLOAT in a.kind else integers} {a}, {b.name}")

    return apply


@dataclass(frozen=True)
class Value:
    """An LLVM value with its type. Pointer arithmetic counts 32-bit elements."""

    kind: str
    name: str

    # "contract" lets a product and a sum become one instruction; nothing else is reordered.
    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__, __rsub__ = (_operator("sub", "fsub contract", side) for side in (False, True))
    __truediv__, __rtruediv__ = (_operator("", "fdiv", side) for side in (False, True))
    __floordiv__, __mod__, __xor__ = _operator("sdiv"), _operator("srem"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sgt", "fcmp ogt")

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("Only the running kernel knows: use `when` or `where`.")

    def load(self, kind: str = FLOATS) -> Value:
        return emit(kind, f"load {kind}, {self}, align 4")

    def store(self, value: Value) -> None:
        write(f"store {value}, {self}, align 4")

    def load_first(self, lanes: Value) -> Value:
        """Load the first `lanes` lanes. The others are 0, and their memory is not touched."""
        operands = self, Value("i32", "4"), first(lanes), as_kind(0, FLOATS)
        return call(FLOATS, f"llvm.masked.load.v{LANES}f32.p0", *operands)

    def store_first(self, lanes: Value, value: Value) -> None:
        with when(lanes > LANES - 1):  # a masked store is slow on AMD's AVX2
            self.store(value)
        with when(lanes < LANES):
            operands = value, self, Value("i32", "4"), first(lanes)
            call("void", f"llvm.masked.store.v{LANES}f32.p0", *operands)

    def add_first(self, lanes: Value, value: Value) -> None:
        self.store_first(lanes, self.load_first(lanes) + value)

    def prefetch(self) -> None:
        call("void", "llvm.prefetch.p0", self, *(Value("i32", n) for n in "031"))

    def view(self, kind: str) -> Value:
        return emit(kind, f"bitcast {self} to {kind}")

    def sum(self) -> Value:
        function = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return call(FLOAT, function, as_kind(0, FLOAT), self, flags="reassoc")

    def max(self) -> Value:
        return call(FLOAT, f"llvm.vector.reduce.fmax.v{LANES}f32", self)


class Variable:
    """A mutable variable on the kernel's stack, for values that change between iterations."""

    def __init__(self, start: Any, kind: str = FLOATS) -> None:
        self._kind, self._place = kind, stack(LANES)
        self.value = start

    @property
    def value(self) -> Value:
        return self._place.load(self._kind)

    @value.setter
    def value(self, new: Any) -> None:
        self._place.store(as_kind(new, self._kind))


def stack(floats: int) -> Value:
    name = f"%v{next(_numbers)}"
    bodies[-1].slots.append(f"{name} = alloca [{floats} x float], align 64")
    return Value(POINTER, name)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    label = f"b{next(_numbers)}"
    write(f"br {condition}, label %{label}.then, label %{label}.end", f"{label}.then:")
    yield
    write(f"br label %{label}.end", f"{label}.end:")


def repeat(following: Callable[[], Value], stop: Any) -> Iterator[Value]:
    """Loop over what `following` gives, for as long as that is below `stop`."""
    label = f"b{next(_numbers)}"
    write(f"br label %{label}", f"{label}:")
    index = following()
    write(f"br {index < stop}, label %{label}.body, label %{label}.end", f"{label}.body:")
    yield index
    write(f"br label %{label}", f"{label}.end:")


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    counter = Variable(start, INT)
    for index in repeat(lambda: counter.value, stop):
        yield index
        counter.value = index + step


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = _alike(a, b)
    if condition.kind == MASK and a.kind == FLOAT:
        a, b = as_kind(a, FLOATS), as_kind(b, FLOATS)
    return emit(a.kind, f"select {condition}, {a}, {b}")


def least(a: Any, b: Any) -> Value:
    return where(a < b, a, b)


def shuffle(a: Value, places: list[int], b: Value | None = None) -> Value:
    """Pick lanes of `a` by index. Indices from LANES on pick those of `b`."""
    return emit(a.kind, f"shufflevector {a}, {a if b is None else b}, {numbered(places)}")


def numbered(lanes: Any = range(LANES)) -> Value:
    return Value(BITS, f"<{', '.join(f'i32 {lane}' for lane in lanes)}>")


def first(lanes: Value) -> Value:
    return numbered() < lanes
