"""What a torch operator reads and writes, from its schema, and one call of it as operands."""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...base.errors import UnreadableError
from ...devices.protocol import Stats, Tally
from ...tensors import fast_path
from ...tensors.measure import Measurement, measure
from ...tensors.views import View
from ...tracing import integers, opnames
from ...tracing.operands import Kinds, Operand, Storage
from . import compat, maps, memory

T = TypeVar("T")

NARROW_INTEGERS = frozenset((torch.int8, torch.int16, torch.int32))
_INTEGERS = NARROW_INTEGERS | {torch.uint8, torch.int64}
_EMPTY = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_NO_NEW_VALUES = {
    "unsafe_view",
    "resize",
    "resize_as",
    "set",
    "record_stream",
    "detach",
    "unsafe_split",
}
_IGNORES_FIRST = {"copy", "fill", "zero", "normal", "uniform", "random", "exponential"}
_SHAPE_ONLY = {
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
_BOUNDING = {"add", "clamp", "clamp_min"}
_ROUTINE = {"add", "local_scalar_dense", "item"}  # Their roles can be seen to after they have run.
_ZEROS_AND_ONES = {"zero", "zeros", "zeros_like", "ones", "ones_like", "bernoulli"}
_KEEP_FINITE = {"aten::add_", "aten::sub_", "aten::mul_"}
_ON_LISTS = re.compile(r"(_amp)?_foreach_|_fused_")
_NOT_POINTWISE_ON_LISTS = {"norm", "max", "powsum", "mm"}
# On a GPU, attention pads its logsumexp with Inf. CTC's table holds -Inf, and is not all written.
_HAS_WORKSPACES = re.compile(
    r"(scaled_dot_product_\w+|flash|efficient|cudnn)_attention(_forward|_for_cpu|_overrideable)?"
    r"|ctc_loss"
)
_WORKSPACES = {"logsumexp", "log_alpha"}
_LARGEST_SAVED = 1 << 16  # Elements of an in-place op's input that are copied, for the finding.
_NUMBER_TYPES = ("number", "Optional[number]", "Tensor", "List[number]")


class Refused(NamedTuple):
    """The bad values that an op checks for, and in which of its arguments."""

    arguments: tuple[str, ...]
    kinds: Kinds


_REFUSED = {
    "binary_cross_entropy": Refused(("self", "target"), Kinds.ALL),
    "bernoulli": Refused(("self", "p"), Kinds.ALL),
    "multinomial": Refused(("self",), Kinds.ALL),
    "normal": Refused(("std",), Kinds.NAN | Kinds.NEG_INF),
    "poisson": Refused(("self",), Kinds.NAN | Kinds.NEG_INF),
}


@dataclass(frozen=True, slots=True)  # Slots are read faster than a named tuple's fields.
class Operator:
    func: Any
    name: str
    plain: bool
    """It makes new tensors from its inputs, and needs nothing done before it runs."""
    is_view: bool
    """Its results are its inputs' memory, so there is nothing new to look at."""
    written: tuple[int, ...] = ()
    """The places of the arguments that it writes, in ``names``."""
    unread: tuple[int, ...] = ()
    saved: tuple[int, ...] = ()
    """Those that it both reads and writes."""
    names: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()
    """The places where a Python number is an operand, not a setting."""
    role: str = ""
    pointwise: bool = False
    repeatable: bool = False
    per_item: bool = False
    """It does the same to each item of its lists."""
    refuses: Refused | None = None
    casts: bool = False
    can_wrap: bool = False
    is_extension: bool = False
    """Its schema cannot say that it only writes an argument, and does not read it."""
    has_workspaces: bool = False
    """Its results after the first are only for its backward pass."""
    clamps: bool = False
    updates: bool = False
    """It writes and returns its first argument, and only that needs care before it runs."""
    keeps_finite: bool = False
    """Given a number between -1 and 1, it cannot make a finite tensor bad."""
    always_finite: bool = False
    """It writes only zeros and ones."""


def describe(func: Any) -> Operator:
    schema = compat.schema_of(func)
    namespace, _, name = schema.name.partition("::")
    short, arguments = opnames.plain(name), schema.arguments
    names = tuple(argument.name for argument in arguments)
    written = [n for n, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
    role = ""
    if opnames.canonical(name) == "batch_norm" and "running_mean" in names:
        written = [names.index("running_mean"), names.index("running_var")]  # It does not say so.
        role = "statistics"
    elif "c10d" in namespace:
        role = "communication"
    elif short in ("lift_fresh", "lift_fresh_copy"):
        name, role = "input", "entry"
    elif short in ("local_scalar_dense", "item"):
        role = "escape"
    elif short == "assert_async":
        role = "assertion"
    elif short in _EMPTY or short in opnames.DECIDERS or short in _BOUNDING:
        role = (
            "empty" if short in _EMPTY else "decider" if short in opnames.DECIDERS else "bounding"
        )

    # Under inference_mode, composite ops such as `to` arrive whole. They claim to be views, and
    # may copy.
    composite = False
    with contextlib.suppress(RuntimeError):  # Size queries are not in the dispatcher's table.
        composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    aliases = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    is_view = not role and (
        short in _NO_NEW_VALUES
        or (aliases and not composite)
        or torch.Tag.inplace_view in func.tags
    )
    per_item = (
        bool(_ON_LISTS.match(name) and arguments) and str(arguments[0].type) == "List[Tensor]"
    )
    unread = [n for n in written if arguments[n].kwarg_only]
    if namespace == "aten":  # What is truly bad in a workspace is bad in another input too.
        unread += [place for place, each in enumerate(names) if each in _WORKSPACES]
    is_shape_only = short in _SHAPE_ONLY or (short == "bernoulli" and "p" in names)
    if is_shape_only or (written and short in _IGNORES_FIRST):
        unread.append(0)
    clamps = short in opnames.CLAMPS and not per_item
    casts = opnames.canonical(name) == "cast" or short == "type_as"
    refuses = _REFUSED.get(short) if namespace == "aten" else None
    read = {a.name for n, a in enumerate(arguments) if n not in unread and "Tensor" in str(a.type)}
    if refuses and read.isdisjoint(refuses.arguments):  # As in dropout, where p is a number.
        refuses = None
    is_routine = not refuses and (not role or (namespace == "aten" and short in _ROUTINE))
    returns_first = [str(each.type) for each in (*arguments[:1], *schema.returns)] == ["Tensor"] * 2
    is_in_place = namespace == "aten" and written == [0] and returns_first and name.endswith("_")
    return Operator(
        func,
        name.lstrip("_"),
        plain=is_routine and not written,
        updates=is_routine and is_in_place and not (clamps or casts),
        always_finite=namespace == "aten" and short in _ZEROS_AND_ONES and not refuses,
        keeps_finite=schema.name in _KEEP_FINITE,
        is_view=is_view or namespace in ("profiler", "prim"),
        written=tuple(written),
        unread=tuple(unread),
        saved=tuple(place for place in written if place not in unread),
        names=names,
        numbers=tuple(
            n
            for n, a in enumerate(arguments)
            if str(a.type) in _NUMBER_TYPES
            and a.name not in ("alpha", "beta", "p", "ord", "correction")
        ),
        role=role,
        pointwise=torch.Tag.pointwise in func.tags
        or opnames.is_pointwise(name)
        or (per_item and short not in _NOT_POINTWISE_ON_LISTS),
        repeatable=namespace == "aten" and torch.Tag.nondeterministic_seeded not in func.tags,
        per_item=per_item,
        clamps=clamps,
        is_extension=namespace != "aten" and not role,
        refuses=refuses,
        can_wrap=integers.can_wrap(name) and is_routine and not (written or per_item),
        casts=casts,
        has_workspaces=namespace == "aten"
        and len(schema.returns) > 1
        and bool(_HAS_WORKSPACES.fullmatch(short)),
    )


def floats_in(value: Any) -> Iterator[Any]:
    """The tensors that could hold NaN."""
    if isinstance(value, torch.Tensor):
        if value.dtype.is_floating_point or value.dtype.is_complex:
            yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from floats_in(item)


def operand(tensor: Any) -> Operand | None:
    return operands([tensor])[0]


def operands(tensors: Sequence[Any], copies: Sequence[Any] = ()) -> list[Operand | None]:
    """With one wait for a device. ``copies`` may have the values that each had earlier."""
    found = [_views(*pair) for pair in zip(tensors, copies or [None] * len(tensors), strict=True)]
    try:
        figures = iter(measure([values for _, _, values in filter(None, found)]))
    except UnreadableError:
        return [None] * len(tensors)
    return [each and _operand(*each, next(figures)) for each in found]


def _operand(holder: Any, view: View, values: View, measured: Measurement) -> Operand:
    kind = Operand if holder.is_cpu else maps.DeviceOperand
    return kind(view, storage_of(holder), copy=values, measured=measured)


def _views(tensor: Any, copy: Any) -> tuple[Any, View, View] | None:
    """A sparse or wrapped tensor stands as the dense one that holds its values."""
    try:
        view: View | None = memory.plain(holder := tensor)
        if view is None:
            holder = memory.holder(tensor)
            view = memory.plain(holder) or memory.view(holder)
        return holder, view, view if copy is None else memory.view(memory.holder(copy))
    except UnreadableError:
        return None


def before_writing(tensors: Iterable[Any]) -> dict[int, Any]:
    """By ``id``, what an op is about to overwrite: a copy, or if that is costly, its figures."""
    saved, large = {}, []
    for tensor in tensors:
        if tensor.numel() > _LARGEST_SAVED:
            large.append(tensor)
        else:
            saved[id(tensor)] = tensor.clone()
    if large:
        figures: Sequence[Stats | None]
        figures = fast_path.stats(large) or [x.stats if x else None for x in operands(large)]
        for tensor, stats in zip(large, figures, strict=True):
            saved[id(tensor)] = stats if stats and stats.first_bad is None else tensor.clone()
    return saved


def _overwritten(tensor: Any, stats: Stats) -> Operand | None:
    """As it was when it had these figures, and was finite."""
    if (found := _views(tensor, None)) is None:
        return None
    tally = Tally(stats.numel, 0, 0, 0, stats.num_zero, stats.min, stats.max, stats.mean)
    earlier = _operand(*found, Measurement(stats, tally, None))
    earlier.forget_values()
    return earlier


def has_wrapped(operator: Operator, arguments: Sequence[Any], result: Any) -> bool:
    """On a device this would cost a wait, so there it is not asked."""
    is_readable = result.is_cpu and result.layout == torch.strided and not result.is_nested
    if not (is_readable and result.numel()) or result.min().item() >= 0:  # Far cheaper than below.
        return False
    arrays: list[Any] = []
    for each in (*arguments, result):
        if isinstance(each, int):
            arrays.append(each)
        elif isinstance(each, torch.Tensor):
            if not (each.is_cpu and each.layout == torch.strided and each.dtype in _INTEGERS):
                return False
            arrays.append(np.from_dlpack(each))
    return integers.has_wrapped(operator.name, arrays[:-1], arrays[-1])


def is_whole(tensor: Any, storage: Storage) -> bool:
    return bool(tensor.numel() * tensor.element_size() >= storage.size)


def storage_of(tensor: Any) -> Storage:
    try:
        storage = tensor.untyped_storage()
        return Storage(id(storage), storage.data_ptr(), storage.nbytes(), storage)
    except RuntimeError:  # mkldnn, and other layouts that hide their memory.
        return Storage(id(tensor), 0, 0, tensor)


class ByStorage(dict[Hashable, tuple[T, Callable[[], Any]]]):
    """Notes that end with their storages. To ask whether there are any runs no Python code."""

    def put(self, storage: Storage, note: T) -> None:
        key = storage.key
        self[key] = note, weakref.ref(storage.anchor, lambda _: self.pop(key, None))

    def of(self, storage: Storage) -> T | None:
        return entry[0] if (entry := self.get(storage.key)) else None


class Call:
    """The arguments of one call, by their places in the schema."""

    def __init__(self, operator: Operator, arguments: list[Any], before: dict[int, Any]) -> None:
        """``before`` has, by ``id``, a copy or the Stats of each tensor that has been written."""
        self._operator, self.arguments, self._before = operator, arguments, before

    @staticmethod
    def ordered(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return [*args, *map(kwargs.get, operator.names[len(args) :])]

    def item(self, number: int) -> Call:
        """The call that a list operator makes for one of its items."""
        own = [
            a[number : number + 1] if isinstance(a, (list, tuple)) else a for a in self.arguments
        ]
        return Call(self._operator, own, self._before)

    def outputs(self, result: Any, arguments: list[Any] | None = None) -> list[Any]:
        arguments = self.arguments if arguments is None else arguments
        written = [t for place in self._operator.written for t in floats_in(arguments[place])]
        result = result[0] if self._operator.has_workspaces and result else result
        return list({id(tensor): tensor for tensor in (*floats_in(result), *written)}.values())

    def workspaces(self, result: Any) -> list[Any]:
        return list(floats_in(result[1:])) if self._operator.has_workspaces else []

    def read(self) -> list[Any]:
        """The arguments whose values it uses."""
        return [a for place, a in enumerate(self.arguments) if place not in self._operator.unread]

    def named(self, names: Sequence[str]) -> list[Any]:
        pairs = enumerate(zip(self._operator.names, self.arguments, strict=False))
        return [
            a for place, (name, a) in pairs if name in names and place not in self._operator.unread
        ]

    def first(self) -> Any:
        return self.arguments[0]

    def writes(self, tensor: Any) -> bool:
        return any(tensor is each for each in self.outputs(None))

    def settings(self) -> dict[str, Any]:
        pairs = zip(self._operator.names, self.arguments, strict=False)
        return {name: value for name, value in pairs if type(value) in (int, float, bool)}

    @functools.cached_property
    def _read(self) -> list[tuple[int, int | None, Operand]]:
        """Each input's argument, its place in that if it is a list, and its operand."""
        found: list[tuple[int, int | None, Any]] = []
        pending = {}
        for place, argument in enumerate(self.arguments):
            if place in self._operator.unread:
                continue
            items = (
                enumerate(argument) if isinstance(argument, (list, tuple)) else [(None, argument)]
            )
            for within, item in items:
                each = None
                if isinstance(item, torch.Tensor):
                    if isinstance(earlier := self._before.get(id(item)), Stats):
                        each = _overwritten(item, earlier)
                    else:
                        pending[len(found)] = item, earlier
                elif isinstance(item, (int, float, complex)) and place in self._operator.numbers:
                    each = Operand.of_number(item)
                found.append((place, within, each))
        measured = operands(*zip(*pending.values(), strict=True)) if pending else []
        for number, each in zip(pending, measured, strict=True):
            found[number] = (*found[number][:2], each)
        read = [(place, within, each) for place, within, each in found if each is not None]
        for place, _, each in read if self._operator.names else ():
            each.argument = self._operator.names[place]
        return read

    def inputs(self) -> list[Operand]:
        return [each for *_, each in self._read]

    def tensors(self) -> list[Any]:
        """What ``inputs`` were made from."""
        return [self.arguments[p] if n is None else self.arguments[p][n] for p, n, _ in self._read]

    def again(self, masks: Sequence[Any]) -> list[Any]:
        """Runs it on copies, with 1 in place of the masked elements."""
        arguments = self._copied(self.arguments)
        for (place, within, _), mask in zip(self._read, masks, strict=True):
            holder, key = (arguments, place) if within is None else (arguments[place], within)
            if mask is not None and isinstance(holder[key], torch.Tensor):
                holder[key].masked_fill_(maps.as_tensor(mask, holder[key].device), 1)
            elif mask is not None and mask.any():
                holder[key] = 1.0
        schema = compat.schema_of(self._operator.func).arguments
        given = [
            (a, value)
            for a, value in zip(schema, arguments, strict=True)
            if value is not None or not a.has_default_value()
        ]
        result = self._operator.func(**{a.name: value for a, value in given})
        return operands(self.outputs(result, arguments))

    def _copied(self, item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return list(map(self._copied, item))
        return self._before.get(id(item), item).clone() if isinstance(item, torch.Tensor) else item
