"""Every name of torch's that nanguard uses and torch does not promise to keep."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...base.patching import Undo
from ...base.private import Missing, PrivateNames, Unsupported, always

NAMES = PrivateNames("torch")
_find, _attribute = NAMES.find, NAMES.attribute
_TRACING = "torch's operations are not traced"

# Tensors

base_of = _find(
    "torch:Tensor._base.__get__",
    lost="a view of a weight is not known to be one",
    otherwise=always(None),
)
BASE = "_base"
"""For the CPU backend, which reads it by name."""
implementation_of = _find("torch:Tensor._cdata.__get__", otherwise=always(None))
"""The address of its ``TensorImpl``."""
EXTENSION_FILE = _find("torch:_C.__file__", otherwise=None)
increment_version = _find(
    "torch:_C._increment_version", otherwise=torch.autograd.graph.increment_version
)
_ever_new = itertools.count(-1, -1)
version_of = _find(
    "torch:Tensor._version.__get__",
    lost="writes to a tensor cannot be seen: a guard copies all arguments, and MasterWeights "
    "cannot be used",
    otherwise=lambda tensor: next(_ever_new),
)
raw_stream = _find(
    "torch:_C._cuda_getCurrentRawStream",
    otherwise=lambda index: torch.cuda.current_stream(index).cuda_stream,
)
# Without these two, such tensors are still refused, for having no memory.
FakeTensor = _find("torch._subclasses:FakeTensor", otherwise=())
is_zero_tensor = _find("torch:Tensor._is_zerotensor", otherwise=always(False))


def _coalesced_values(tensor: Any) -> Any:
    return tensor.detach().coalesce().values()


_IN_SPARSE = "sparse tensors are copied to be read, and cannot be unscaled"
sparse_values = _find("torch:Tensor._values", lost=_IN_SPARSE, otherwise=_coalesced_values)
_sparse_indices = _find("torch:Tensor._indices", lost=_IN_SPARSE)
if isinstance(_sparse_indices, Missing):  # The values must be in the order of the indices.
    sparse_values = Missing(_sparse_indices.message, _coalesced_values)


def sparse_indices(tensor: Any) -> Any:
    is_copied = isinstance(sparse_values, Missing)
    return tensor.coalesce().indices() if is_copied else _sparse_indices(tensor)


_IN_TRANSFORMS = "tensors cannot be read inside a torch.func transform"
is_transformed = _find(
    "torch:_C._functorch.is_functorch_wrapped_tensor", otherwise=always(False)
)  # They too are refused for having no memory.
untransformed = _find("torch:_C._functorch.get_unwrapped", lost=_IN_TRANSFORMS)
is_functional = _find("torch:_is_functional_tensor", lost=_IN_TRANSFORMS)
apply_pending_writes = _find("torch:_sync", lost=_IN_TRANSFORMS)


def _norm_of_each(tensors: Any, order: float) -> list[Any]:
    return [torch.linalg.vector_norm(each, order) for each in tensors]


def _multiply_each(tensors: Any, factor: Any) -> None:
    for each in tensors:
        each.mul_(factor)


foreach_norm = _find("torch:_foreach_norm", otherwise=_norm_of_each)
foreach_mul_ = _find("torch:_foreach_mul_", otherwise=_multiply_each)
without_modes = _find(
    "torch:_C._DisableTorchDispatch",
    lost="a trace takes the operations that check a tensor on a GPU for the program's own",
    otherwise=contextlib.nullcontext,
)
without_overrides = _find("torch:_C.DisableTorchFunction", otherwise=contextlib.nullcontext)
without_transforms = _find("torch:_C._DisableFuncTorch", otherwise=contextlib.nullcontext)

locate_shard = NAMES.later(
    "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    lost="a bad value in a DTensor is placed within its shard, and not within the whole",
    otherwise=always(((), ())),
)

# Modules

_MODULE = torch.nn.Module()
children_of = _attribute(
    "Module._modules", otherwise=lambda module: dict(module.named_children()), sample=_MODULE
)
parameters_of = _attribute(
    "Module._parameters",
    otherwise=lambda module: dict(module.named_parameters(recurse=False)),
    sample=_MODULE,
)
buffers_of = _attribute(
    "Module._buffers",
    otherwise=lambda module: dict(module.named_buffers(recurse=False)),
    sample=_MODULE,
)
_saver_of = _attribute("Module._save_to_state_dict", otherwise=always(None))


def bundle(modules: Mapping[str, Any]) -> Any:
    """One module that holds several. ``add_module`` refuses names such as "train" and "a.b"."""
    holder = torch.nn.Module()
    children_of(holder).update(modules)
    for name in modules.keys() - children_of(holder).keys():
        holder.add_module(name, modules[name])
    return holder


COMPILED_CHILD = "_orig_mod"
"""Under this name, what ``torch.compile`` returns holds the module that it was given."""


def is_compiled(module: Any) -> bool:
    return COMPILED_CHILD in children_of(module) or bool(vars(module).get("_compiled_call_impl"))


CALL_MODULE = "_call_impl"
_UNHEARD = "`with guard:` cannot hear a model being called, and so replays nothing"
call_module = _find(f"torch.nn:Module.{CALL_MODULE}", lost=_UNHEARD)
never_compile = NAMES.later(
    "torch._dynamo.eval_frame:skip_code",
    lost="under `with guard:` a compiled model may be compiled again",
    otherwise=always(None),
)
_compiled_codes = NAMES.later(
    "torch._dynamo.convert_frame:output_codes.seen.__len__", otherwise=always(1)
)


def has_compiled() -> bool:
    return bool(_compiled_codes())


def is_joined(module: Any) -> bool:
    """Whether it is running under DistributedDataParallel's ``Join``."""
    return bool(getattr(vars(module).get("_join_config"), "enable", False))


def own_state(module: Any, prefix: str) -> dict[str, Any]:
    """Its state dict, if possible without its submodules'."""
    if (save := _saver_of(module)) is None:
        return dict(module.state_dict(prefix=prefix, keep_vars=True))
    save(state := {}, prefix, keep_vars=True)  # type: ignore[var-annotated]
    return state


def set_stance(undo: Undo, name: str) -> None:
    """torch's context acts as it is made, before the way back could be noted."""
    with contextlib.suppress(ImportError, KeyError):
        names = vars(importlib.import_module("torch._dynamo.eval_frame"))
        undo.add(names.update, {"_stance": names["_stance"]})
    # In torch 2.6, each use takes three references to None, which Python 3.11 can run out of.
    for _ in range(3):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))
    undo.enter(torch.compiler.set_stance(name))


# The workers of a DataLoader

_IN_WORKERS = "a bad value that a DataLoader's worker made is taken for bad input"
dataset_kinds = _find("torch.utils.data:_DatasetKind", lost=_IN_WORKERS)
FETCHERS = tuple(
    _find(f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher", lost=_IN_WORKERS)
    for kind in ("Map", "Iterable")
)

# TorchScript

_SCRIPT = "what TorchScript holds beside its parameters and buffers cannot be read"
OF_SCRIPT = frozenset(("_c", "_actual_script_module"))
compiled_part = _attribute("ScriptModule._c", lost=_SCRIPT)
script_layout = _find("torch:_C.ConcreteModuleType.from_jit_type", lost=_SCRIPT)
type_getter = _attribute("ScriptObject._type", lost=_SCRIPT)
method_getter = _attribute("ScriptObject._get_method", lost=_SCRIPT)
method_lister = _attribute("ScriptObject._method_names", lost=_SCRIPT)

# Optimizers and scalers


def note_step(optimizer: Any) -> None:
    """Or a scheduler warns that it was called before the optimizer."""
    optimizer._opt_called = True


CLIP_BY_NORM = "_clip_grads_with_norm_"
"""``clip_grad_norm_`` looks it up at each call, under whatever name a program has that."""
clip_by_norm = _find(
    f"torch.nn.utils.clip_grad:{CLIP_BY_NORM}",
    lost="a run's history has the sizes of its gradients after clipping",
    otherwise=always(None),
)


def takes_found_inf(optimizer: Any) -> bool:
    """Some that say so, as Apex's do, want the scaler itself instead."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return False
    is_fused = all(group.get("fused", True) for group in optimizer.param_groups)
    return is_fused and not _takes_scaler(optimizer.__class__)


@functools.cache
def _takes_scaler(cls: Any) -> bool:
    return "grad_scaler" in inspect.signature(cls.step).parameters


_IN_SCALERS = (
    "a guard cannot replay a step that has a GradScaler, or keep the scale from falling when it "
    "skips one"
)
_states_of = _attribute("GradScaler._per_optimizer_states", lost=_IN_SCALERS)
scale_of = _attribute("GradScaler._scale", lost=f"{_IN_SCALERS}; nanguard's cannot be used")
unscale_hook = _find(
    "torch.amp:GradScaler._unscale_grads_", lost="nanguard's GradScaler cannot be used"
)


def _state_of(scaler: Any, optimizer: Any) -> Any:
    state = _states_of(scaler)[id(optimizer)]
    if not {"stage", "found_inf_per_device"} <= state.keys():
        raise Unsupported(NAMES.message("stage or found_inf_per_device in a scaler", _IN_SCALERS))
    return state


def scaler_verdicts(scaler: Any, optimizer: Any) -> dict[Any, Any] | None:
    """Its own ``found_inf`` for each device, or ``None`` if it has yet to look at the gradients."""
    state = _state_of(scaler, optimizer)
    return None if state["stage"].name == "READY" else state["found_inf_per_device"]


def record_step(scaler: Any, optimizer: Any, *, found_inf: bool) -> None:
    state, scale = _state_of(scaler, optimizer), scale_of(scaler)
    if scale is not None:
        state["found_inf_per_device"] = {scale.device: scale.new_full((), float(found_inf))}
    state["stage"] = type(state["stage"]).STEPPED


def forget_step(scaler: Any) -> None:
    scaler._per_optimizer_states = states = copy.copy(_states_of(scaler))
    states.clear()


@functools.cache
def accelerator() -> str | None:
    """The kind that torch was built for. To ask whether one is there would start its driver."""
    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # How torch 2.6 says that there is none.
        return None
    return None if device is None else str(device.type)


collective_counter = _attribute(
    "ProcessGroup._get_sequence_number_for_group",
    lost="ranks that share their gradients by hand are guarded each by itself",
    otherwise=always(always(0)),
)

# Data loaders

_NO_ROWS = "an incident does not say which rows of the data set are at fault"
LoaderIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter", lost=_NO_ROWS)
NEXT_INDEX = "_next_index"


def is_indexed(iterator: Any) -> bool:
    """Whether its batches come from a data set by their indices, and in the order asked for."""
    own = vars(iterator)
    return bool(own.get("_dataset_kind") == 0 and own.get("_in_order", True))


def numbers_of(iterator: Any) -> tuple[int, int]:
    """Of the next batch that it will ask its workers for, and of the last that it gave."""
    return vars(iterator).get("_send_idx", 0), vars(iterator).get("_rcvd_idx", 1) - 1


def source_of(iterator: Any) -> tuple[Any, Any]:
    """Its data set, and the function that joins samples, if it does so by itself."""
    own = vars(iterator)
    return own.get("_dataset"), own.get("_collate_fn") if own.get("_auto_collation") else None


# Compiled code

GENERATED = "torch._inductor.runtime.compile_tasks."
"""The modules that call Inductor's kernels."""


def compiled_function(frame: Any) -> Any:
    """If this is the frame of what ``torch.compile`` returns, what that was given."""
    code = frame.f_code
    is_torchs = code.co_filename.endswith("eval_frame.py") and "callback" in code.co_freevars
    return frame.f_locals.get("fn") if is_torchs else None


# Autograd

running_pass = _find(
    "torch:_C._current_graph_task_id",
    lost="a backward pass within another, as under reentrant checkpointing, counts as a new one",
    otherwise=always(-1),
)
running_node = _find("torch:_C._current_autograd_node", lost=_TRACING)
_BACKWARD_LINES = "an operation of a backward pass is not traced back to its forward line"
next_node_number = _find(
    "torch.autograd:_get_sequence_nr", lost=_BACKWARD_LINES, otherwise=always(0)
)
number_of_node = _attribute("Node._sequence_nr", lost=_BACKWARD_LINES, otherwise=always(always(-1)))


def sequence_number(node: Any) -> int:
    try:
        return int(node._sequence_nr())
    except AttributeError:
        return int(number_of_node(node)())


_SHOWS_HOOKS = _find("torch:_C._autograd.SavedTensor.unpack_hook") is not None


def saved_tensors(node: Any) -> Iterator[Any]:
    """Those that can be had as they are. To unpack a checkpoint's would run the model."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError, AttributeError):  # Freed by a backward pass.
                saved = getattr(node, name)
                for each in saved if isinstance(saved, tuple) else [saved]:
                    if not _SHOWS_HOOKS:
                        yield _by_hooking(each)
                    elif each.unpack_hook is None:
                        yield each.data


@functools.cache
def saved_names(cls: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the tensors that a class of nodes keeps for the backward pass, and of all else."""
    tensors, everything = (
        [name.removeprefix(prefix) for name in dir(cls) if name.startswith(prefix)]
        for prefix in ("_raw_saved_", "_saved_")
    )
    return tuple(tensors), tuple(name for name in everything if name not in tensors)


def saved_tensor(node: Any, name: str, *, at_any_cost: bool) -> Any:
    """``None`` unless it is there as one tensor. An older torch may have to compute it again."""
    try:
        if not _SHOWS_HOOKS:
            saved = saved_setting(node, name) if at_any_cost else None
            return saved if isinstance(saved, torch.Tensor) else None
        saved = getattr(node, f"_raw_saved_{name}")
        return saved.data if saved.unpack_hook is None else None
    except (RuntimeError, AttributeError):  # It has been freed, or is a list.
        return None


def saved_setting(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def _by_hooking(saved: Any) -> Any:
    """A hook is given the tensor at once. It is refused if there is one already."""
    given = []

    def pack(tensor: Any) -> Any:
        given.append(tensor)
        return tensor

    with contextlib.ExitStack() as stack:
        for _ in mode_stack():  # Under any mode it fails half way for a number, and ruins the node.
            stack.callback(push_mode, pop_mode())
        saved.register_hooks(pack, lambda tensor: tensor)
    return given[0]


# Dispatch

DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", lost=_TRACING)
push_mode = _find("torch.utils._python_dispatch:_push_mode", lost=_TRACING)
pop_mode = _find("torch.utils._python_dispatch:_pop_mode", lost=_TRACING)
mode_stack = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", lost=_TRACING)
schema_of = _attribute("OpOverload._schema", lost=_TRACING)
# To trace without it would lose the gradients of torch.cond and its kind.
HigherOrderOperator = _find("torch._ops:HigherOrderOperator", lost=_TRACING)
dispatch_higher_order = _find("torch._ops:HigherOrderOperator.dispatch", lost=_TRACING)


class Mode(DispatchMode if isinstance(DispatchMode, type) else object):  # type: ignore[misc]
    tracer: Any

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and the wrapper is slow.


def hear_eager_calls(undo: Undo, hear: Any) -> None:
    """Calls ``hear()`` whenever the stance makes a compiled function run as it was written."""
    names = vars(importlib.import_module("torch._dynamo.eval_frame"))
    if (choose := names.get("_callback_from_stance")) is None:
        return

    def chosen(callback: Any) -> Any:
        if (result := choose(callback)) is None and callback:
            hear()
        return result

    undo.add(names.update, {"_callback_from_stance": choose})
    names["_callback_from_stance"] = chosen
