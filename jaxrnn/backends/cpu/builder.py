"""LLVM IR written as Python: values with operators, typed pointers, records, loops and branches."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

VOID, BYTE, INT32, INT, ADDRESS = ir.VoidType(), ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def scalar_type(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _binary(integer: str, floating: str = "", swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        operands = self.ir, self.code.value(other, self.type).ir
        build = getattr(self.code.ir, floating if self.is_float else integer)
        return Value(self.code, build(*operands[:: -1 if swapped else 1]))

    return method


def _comparison(symbol: str) -> Any:
    def method(self: Value, other: Any) -> Value:
        builder = self.code.ir
        floating = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered  # as in IEEE 754
        compare = floating if self.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, self.ir, self.code.value(other, self.type).ir))

    return method


class Value:
    """A signed integer, a float, a flag, or a vector of them. Python numbers mix with it."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.ir, self.type = code, value, value.type

    @property
    def is_float(self) -> bool:
        return not isinstance(scalar_type(self.type), ir.IntType | ir.PointerType)

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _binary("sdiv"), _binary("srem", "frem")
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.ir.fneg(self.ir)) if self.is_float else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the kernel runs; branch on it with Code.when.")

    def choose(self, chosen: Any, other: Any) -> Value:
        """`chosen` where this flag is set, and `other` elsewhere."""
        kind = next((option.type for option in (chosen, other) if isinstance(option, Value)), INT)
        chosen, other = self.code.value(chosen, kind), self.code.value(other, kind)
        return Value(self.code, self.code.ir.select(self.ir, chosen.ir, other.ir))

    def at_most(self, limit: Any) -> Value:
        """Keeps a NaN."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Any) -> Value:
        """Keeps a NaN."""
        return (self < limit).choose(limit, self)

    def cast(self, instruction: str, scalar: ir.Type) -> Value:
        kind = ir.VectorType(scalar, self.type.count) if isinstance(self.type, ir.VectorType) else scalar
        return Value(self.code, getattr(self.code.ir, instruction)(self.ir, kind))

    def splat(self, lanes: int) -> Value:
        builder, kind = self.code.ir, ir.VectorType(self.type, lanes)
        first = builder.insert_element(kind(ir.Undefined), self.ir, INT32(0))
        return Value(self.code, builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)([0] * lanes)))

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.ir.extract_element(self.ir, INT32(index)))

    def to(self, element: ir.Type) -> Pointer:
        """This address as an array of `element`."""
        return Pointer(self, element)


class Pointer:
    """An array, indexed in elements. Integers are read as 64 bits wide, whatever their size in memory."""

    def __init__(self, address: Value, element: ir.Type) -> None:
        self.code, self.address, self.element = address.code, address, element

    def __add__(self, offset: Any) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        moved = self.code.ir.gep(self.address.ir, [self.code.value(offset).ir], source_etype=self.element)
        moved.type = ADDRESS
        return Pointer(Value(self.code, moved), self.element)

    def __getitem__(self, index: Any) -> Value:
        value = Value(self.code, self.code.ir.load((self + index).address.ir, typ=self.element))
        return value.cast("sext", INT) if self.element in (BYTE, INT32) else value

    def __setitem__(self, index: Any, value: Any) -> None:
        is_narrow = self.element in (BYTE, INT32) and isinstance(value, Value)
        value = value.cast("trunc", self.element) if is_narrow else self.code.value(value, self.element)
        self.code.ir.store(value.ir, (self + index).address.ir)

    def load(self, lanes: int) -> Value:
        return Value(self.code, self.code.ir.load(self.address.ir, align=4, typ=ir.VectorType(self.element, lanes)))

    def store(self, vector: Value) -> None:
        self.code.ir.store(vector.ir, self.address.ir, align=4)

    def prefetch(self) -> None:
        read, second_level, data = INT32(0), INT32(2), INT32(1)
        self.code.call("llvm.prefetch.p0", self, read, second_level, data)

    def acquire(self) -> Value:
        return Value(self.code, self.code.ir.load_atomic(self.address.ir, "acquire", 8, typ=INT))

    def atomic(self, operation: str, operand: Any) -> Value:
        """Applies "add", "max" or "xchg" atomically, and returns the value from before."""
        operand = self.code.value(operand).ir
        return Value(self.code, self.code.ir.atomic_rmw(operation, self.address.ir, operand, "acq_rel"))


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, code: Code, first: Any) -> None:
        first = code.value(first)
        self._slot = code.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._slot[0] = value


class Record:
    """A `ctypes.Structure` at an address, with its fields as attributes."""

    _SCALARS: dict[Any, ir.Type] = {ctypes.c_void_p: ADDRESS, ctypes.c_int32: INT32, ctypes.c_int64: INT}  # noqa: RUF012

    def __init__(self, address: Value, structure: Any) -> None:
        vars(self).update(address=address, structure=structure)

    def field(self, name: str) -> Any:
        """A pointer to a scalar field, or the record of a nested one."""
        kind = dict(self.structure._fields_)[name]
        address = (self.address.to(BYTE) + getattr(self.structure, name).offset).address
        return address.to(self._SCALARS[kind]) if kind in self._SCALARS else Record(address, kind)

    def __getattr__(self, name: str) -> Any:
        field = self.field(name)
        return field[0] if isinstance(field, Pointer) else field

    def __setattr__(self, name: str, value: Any) -> None:
        self.field(name)[0] = value

    def __getitem__(self, index: Any) -> Record:
        """The record `index` places on, in an array of them."""
        return Record((self.address.to(BYTE) + index * ctypes.sizeof(self.structure)).address, self.structure)

    def set(self, **fields: Any) -> Record:
        for name, value in fields.items():
            setattr(self, name, value)
        return self


def structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


class Code:
    """The body of one function."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self._entry = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self._entry.position_before(self._entry.branch(body))
        self.ir = ir.IRBuilder(body)
        self.arguments = [Value(self, argument) for argument in function.args]

    def value(self, value: Any, kind: ir.Type = INT) -> Value:
        """`value` as a `Value`; a Python number, or None for null, gets the type `kind`."""
        if isinstance(value, Pointer | Record):
            return value.address
        if isinstance(value, ir.Value):
            value = self.ir.bitcast(value, ADDRESS) if isinstance(value, ir.GlobalValue) else value
            return Value(self, value)
        if isinstance(value, Value):
            return value
        return Value(self, kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value))

    def vector(self, lanes: Sequence[Value]) -> Value:
        vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
        for index, lane in enumerate(lanes):
            vector = self.ir.insert_element(vector, lane.ir, INT32(index))
        return Value(self, vector)

    def allocate(self, element: ir.Type, count: int = 1) -> Pointer:
        slot = self._entry.alloca(element, None if count == 1 else count)
        slot.type = ADDRESS
        return Value(self, slot).to(element)

    def record(self, structure: Any) -> Record:
        """A record on the stack."""
        return Record(self.allocate(INT, -(-ctypes.sizeof(structure) // 8)).address, structure)

    def variable(self, first: Any) -> Variable:
        return Variable(self, first)

    def call(self, function: str | Value, *arguments: Any, result: ir.Type = VOID) -> Value:
        """Calls an address, or a function by name, which is declared if the module lacks it."""
        values = [self.value(argument).ir for argument in arguments]
        signature = ir.FunctionType(result, [value.type for value in values])
        if isinstance(function, Value):
            callee = ir.values.FormattedConstant(signature.as_pointer(), function.ir.get_reference())
            callee.function_type = signature
        else:
            callee = self.ir.module.globals.get(function) or ir.Function(self.ir.module, signature, function)
        return Value(self, self.ir.call(callee, values))

    def address_of(self, name: str) -> Value:
        """A function of another module, to pass on."""
        return self.value(ir.Function(self.ir.module, ir.FunctionType(VOID, []), name))

    def intrinsic(self, name: str, first: Value, *rest: Any) -> Value:
        """An LLVM intrinsic whose operands and result all have one floating-point type."""
        lanes = f"v{first.type.count}" if isinstance(first.type, ir.VectorType) else ""
        operands = [self.value(operand, first.type) for operand in rest]
        return self.call(
            f"llvm.{name}.{lanes}{scalar_type(first.type).intrinsic_name}", first, *operands, result=first.type
        )

    def fma(self, a: Value, b: Any, c: Any) -> Value:
        """a * b + c, fused where the processor can."""
        return self.intrinsic("fmuladd", a, b, c)

    def when(self, flag: Value) -> Any:
        return self.ir.if_then(flag.ir)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().ir, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Any]:
        """Counts like `range`. A loop known to run once is no loop, and its index is a Python integer."""
        if all(isinstance(bound, int) for bound in (start, stop, step)) and start < stop <= start + step:
            yield start
            return
        index = self.variable(start)
        with self.repeat(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    def give(self, result: Any = None) -> None:
        """Returns from the function."""
        kind = self.function.return_value.type
        if kind == VOID:
            self.ir.ret_void()
        else:
            self.ir.ret(self.value(result, kind).ir)


@contextmanager
def define(module: ir.Module, name: str, *parameters: ir.Type, result: ir.Type = VOID) -> Iterator[Code]:
    code = Code(ir.Function(module, ir.FunctionType(result, parameters), name))
    code.function.attributes.add("nounwind")
    yield code
    if not code.ir.block.is_terminated:
        code.give()
