"""Arrays and loops for code that emits LLVM's instructions itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from argand.kernels.lanes import INT, VECTOR, Lanes

_AHEAD_BYTES = 192


def integer(index: Any) -> Any:
    """A Python int as LLVM's. One that is LLVM's already stays."""
    return cgutils.intp_t(index) if isinstance(index, int) else index


class Operand:
    """A Numba array, under full indices. Its last axis must be contiguous for a vector's sake."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder, self.kind = context, builder, kind
        self._view = context.make_array(kind)(context, builder, value)

    def size(self, axis: int) -> Any:
        """The length of an axis."""
        return self.builder.extract_value(self._view.shape, axis)

    def item(self, *index: Any) -> Any:
        """The address of one number."""
        assert len(index) == self.kind.ndim, "an index must be full"
        indices = [*map(integer, index)]
        return cgutils.get_item_pointer(self.context, self.builder, self.kind, self._view, indices)

    def vector(self, *index: Any) -> Any:
        """The address of the vector that starts there."""
        *outer, last = index
        first = self.builder.gep(self.item(*outer, 0), [integer(last)])
        return self.builder.bitcast(first, VECTOR.as_pointer())

    def load(self, *index: Any) -> Lanes:
        """The vector that starts there."""
        return Lanes(self.builder, self.builder.load(self.vector(*index), align=4))

    def store(self, value: Lanes, *index: Any) -> None:
        """The reverse of `load`."""
        self.builder.store(value.value, self.vector(*index), align=4)

    def prefetch(self, *index: Any) -> None:
        """Ask for the memory a few vectors past there."""
        builder, byte = self.builder, ir.IntType(8).as_pointer()
        ahead = builder.gep(builder.bitcast(self.vector(*index), byte), [integer(_AHEAD_BYTES)])
        signature = ir.FunctionType(ir.VoidType(), [byte, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [ahead, INT(0), INT(3), INT(1)])  # read, keep close, data

    def everywhere(self, *index: Any) -> Lanes:
        """One float, in every lane."""
        return Lanes.everywhere(self.builder, self.builder.load(self.item(*index)))


def load_masked(builder: Any, address: Any, mask: Any) -> Lanes:
    """Lanes that the mask leaves out touch no memory, and are zero."""
    arguments = [address, INT(4), mask, VECTOR(None)]
    return Lanes(builder, _masked(builder, "load", VECTOR, arguments))


def store_masked(value: Lanes, address: Any, mask: Any) -> None:
    """The reverse of `load_masked`."""
    _masked(value.builder, "store", ir.VoidType(), [value.value, address, INT(4), mask])


def _masked(builder: Any, access: str, result: Any, arguments: list) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    name = f"llvm.masked.{access}.v{VECTOR.count}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def opaque(builder: Any, index: Any) -> Any:
    """An index that LLVM cannot follow.

    It would give every array that a loop's index runs through a pointer to step, and spill them.
    """
    return builder.asm(ir.FunctionType(index.type, [index.type]), "", "=r,0", [index], False)


@contextmanager
def rolled_range(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM may not unroll, as that would cost registers. Gives its index."""
    module = builder.module
    with cgutils.for_range(builder, integer(count)) as loop:
        yield loop.index
        latch = builder.block
    option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    identity = ir.MDValue(module, [option], name=str(len(module.metadata)))
    identity.operands = (identity, option)  # a loop's metadata must start with itself
    latch.terminator.set_metadata("llvm.loop", identity)
