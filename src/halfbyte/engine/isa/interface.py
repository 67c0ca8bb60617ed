"""What an instruction set provides, and how compiled code sees one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from numba import extending, typeof, types
from numba.core.typing.templates import AttributeTemplate


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """`dot(builder, partial, codes, weights)` emits LLVM code that adds four uint8 × int8 products
    to each channel of a register of partial sums. These are int32, unless there is a
    `total(builder, partial)`: then each is a pair of int16, which that adds up.
    """

    name: str
    features: tuple[str, ...]  # What the processor needs, by LLVM's names.
    lanes: int  # The int32 in a register.
    rows: int  # The positions that the multiplier takes at a time, with two registers for each.
    dot: Callable[..., Any]
    total: Callable[..., Any] | None = None
    beats_runtime: bool = True  # If not, the set is used only on request.

    @property
    def block(self) -> int:
        """The channels in a vector."""
        return 2 * self.lanes

    @property
    def pair_sums(self) -> bool:
        return self.total is not None

    @property
    def _numba_type_(self) -> Any:
        return _type_of(self)


class _SetType(types.Dummy):
    """Each set is a Numba type, so a function that takes `isa` is compiled once for each set, with
    `isa.block` and the other numbers as constants."""

    def __init__(self, isa: InstructionSet) -> None:
        self.set = isa
        super().__init__(isa.name)


_type_of = cache(_SetType)
extending.register_model(_SetType)(extending.models.OpaqueModel)


@extending.unbox(_SetType)
def _unbox(kind: Any, value: Any, boxing: Any) -> Any:
    return extending.NativeValue(boxing.context.get_dummy_value())


@extending.infer_getattr
class _Constants(AttributeTemplate):
    key = _SetType

    def generic_resolve(self, kind: _SetType, name: str) -> Any:
        return types.literal(getattr(kind.set, name))


@extending.lower_getattr_generic(_SetType)
def _constant(context: Any, builder: Any, kind: _SetType, value: Any, name: str) -> Any:
    number = getattr(kind.set, name)
    return context.get_constant(typeof(number), number)
