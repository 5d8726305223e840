"""Runs a copy of a model on fake tensors, which have shapes and dtypes but no data.

torch has fake tensors only in a private module.
"""

import copy
import logging
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.exc import TorchDynamoException
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from remat.adapter.fsdp import FsdpGroup, is_distributed, unshard_in
from remat.adapter.isolation import compiling_aside
from remat.adapter.ops import is_fake, tree_leaves
from remat.adapter.recorder import Recorder, open_recorder
from remat.errors import RematError
from remat.plan.memory.measured import Mark

# A fake tensor raises one of these when an op's result, or the shape of that result, depends on data.
NeedsData = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class FakeRecorder(Recorder):
    """Records what the results of ops on fake tensors would take. The kernels' workspaces are not known."""

    real = False

    def note(self, result: object, arguments: object) -> None:
        for storage in self._storages(result) - self._storages(arguments):
            if isinstance(size := storage.nbytes(), int) and size:
                self.events.append(size)
                weakref.finalize(storage, self._freed, size)

    def _storages(self, tree: object) -> set[torch.UntypedStorage]:
        return {t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and self.sees(t)}

    def _freed(self, size: int) -> None:
        self.events.append(-size)

    def mark(self, mark: Mark) -> None:
        self.events.append(mark)

    def start(self) -> None:
        """There is no profiler to start."""

    def stop(self) -> None:
        """There is no profiler to stop."""


class Fakes(fake_tensor.FakeTensorMode):
    """A mode that makes fake CPU tensors. Code that reads a number out of one gets zero, and `on_read` is called."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.on_read = on_read
        # These list the tensors and the modules that `copy_of` has made, and how FSDP2 had sharded the originals.
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self.groups: list[FsdpGroup] = []
        # During a copy, this has the fake tensor for each piece of memory, so that tied tensors stay tied.
        self.places: dict[tuple[Any, ...], torch.Tensor] = {}
        # This counts nested dispatches. A fake op may be worked out through others, which a real kernel would not call.
        self.depth = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self.depth += 1
        try:
            result = super().dispatch(func, types, args, kwargs or {})
            if self.depth == 1 and isinstance(recorder := open_recorder(), FakeRecorder):
                recorder.note(result, (args, kwargs))
            return result
        except fake_tensor.DataDependentOutputException:
            if func is not torch.ops.aten._local_scalar_dense.default:
                raise
            self.on_read()
            return False if args[0].dtype is torch.bool else 0.0 if args[0].is_floating_point() else 0
        finally:
            self.depth -= 1

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a fake tensor like this one. A subclass that wraps tensors, such as torchao's, wraps fake ones."""
        if is_distributed(tensor):
            raise RematError(
                "of distributed models, only FSDP2's can be analysed offline. Capture a real step instead."
            )
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            inner = {name: self.like(getattr(tensor, name)) for name in names}
            fake = type(tensor).__tensor_unflatten__(inner, context, tensor.size(), tensor.stride())
        else:
            place = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            with self:
                if place not in self.places:
                    self.places[place] = torch.empty_strided(*place[2:4], dtype=tensor.dtype, device="cpu")
                fake = self.places[place].detach()
        return fake.requires_grad_(tensor.requires_grad)

    @staticmethod
    def is_plain(tensor: torch.Tensor) -> bool:
        return not is_traceable_wrapper_subclass(tensor)

    def bytes_of(self, tensors: Iterable[torch.Tensor]) -> int:
        """Return the bytes of these tensors. Of those that share a storage, only the largest counts."""
        parts = (part for t in tensors for part in get_plain_tensors(t, out=[]) if isinstance(part, torch.Tensor))
        largest_last = sorted(parts, key=lambda part: part.nbytes)
        return sum({part.untyped_storage(): part.nbytes for part in largest_last}.values())

    def copy_of(self, model: Callable[..., Any], inputs: Any) -> tuple[Callable[..., Any], Any]:
        """Return fake copies of a model and its inputs, which share no state with the originals.

        The originals' tensors may be on any device, including "meta".
        """
        model = model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)
        memo: dict[int, Any] = {}
        with _Copying(self):
            copies = self._copy_with_its_models(model, memo), self._deepcopy(inputs, memo)
        self.tensors = list(dict.fromkeys(value for value in memo.values() if isinstance(value, torch.Tensor)))
        self.modules = [value for value in memo.values() if isinstance(value, nn.Module)]
        self.places.clear()
        return copies

    def _deepcopy(self, value: Any, memo: dict[int, Any]) -> Any:
        """Copy a value deeply, with the parts that cannot copy themselves onto fake tensors.

        Those parts are sharded modules, and parameters of a library's own class.
        """
        leaves = tree_leaves((value.func, value.args, value.keywords) if isinstance(value, partial) else value)
        owners = (getattr(leaf, "__self__", leaf) for leaf in leaves)
        modules = [module for owner in owners if isinstance(owner, nn.Module) for module in owner.modules()]
        groups, fill_sharded_modules = unshard_in(memo, modules, self.empty)
        self.groups += groups
        parameters = (parameter for module in modules for parameter in module.parameters(recurse=False))
        special = {p: None for p in parameters if type(p) is not nn.Parameter and id(p) not in memo}
        for parameter in special:
            memo[id(parameter)] = nn.Parameter(self.like(parameter), parameter.requires_grad)
        fill_sharded_modules()
        for parameter in (p for p in special if self.is_plain(p) and not is_fake(p)):
            # A parameter may have attributes of its own, such as the scales of a quantized weight's blocks.
            vars(memo[id(parameter)]).update(copy.deepcopy(vars(parameter), memo))
        return copy.deepcopy(value, memo)

    def _copy_with_its_models(self, value: Any, memo: dict[int, Any]) -> Any:
        """Copy a value deeply. A function is copied too, with the modules and tensors in its globals and closure."""
        if not isinstance(value, types.FunctionType) or id(value) in memo:
            return self._deepcopy(value, memo)
        scope, cells = dict(value.__globals__), tuple(types.CellType() for _ in value.__closure__ or ())
        # With this name, Dynamo would read the original module's globals instead of the copies.
        scope.pop("__name__", None)
        function = types.FunctionType(value.__code__.replace(), scope, None, value.__defaults__, cells)
        memo[id(value)], function.__kwdefaults__ = function, value.__kwdefaults__

        def copied(used: Any) -> Any:
            helper = isinstance(used, types.FunctionType) and used.__globals__ is value.__globals__
            stateful = any(isinstance(leaf, nn.Module | torch.Tensor) for leaf in tree_leaves(used))
            used = used._orig_mod if isinstance(used, OptimizedModule) else used
            return self._copy_with_its_models(used, memo) if helper or stateful else used

        scope.update({name: copied(scope[name]) for name in _names_in(value.__code__) if name in scope})
        for cell, original in zip(cells, value.__closure__ or ()):
            cell.cell_contents = copied(original.cell_contents)
        return function


class _Copying(TorchFunctionMode):
    """Makes `deepcopy` give a fake tensor for each real one."""

    def __init__(self, fakes: Fakes) -> None:
        self.fakes = fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter copies itself with `clone`.
        if func in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            return self.fakes.like(args[0])
        return func(*args, **(kwargs or {}))


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


@contextmanager
def compiled_apart(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yield the model compiled with static shapes, in a way that has no effect on other compilations."""
    # These settings mean `dynamic=False`, which some versions of torch would apply to all threads while the model runs.
    static = {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
    with compiling_aside(backend, suppress_errors=False, **static):
        # Lightning wraps `torch.compile`, and stores a deep copy of the backend on a module that is passed by position.
        yield torch.compile(model=model, backend=backend)


def original_error(error: BaseException) -> tuple[BaseException, traceback.StackSummary]:
    """Return what the model's own code raised, and where. Dynamo reports that inside an error of its own."""
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    while isinstance(error, TorchDynamoException) and error.__context__:
        error = error.__context__
    while isinstance(error.__cause__, Exception) and str(error).startswith("Dynamo failed to run"):
        error = error.__cause__
    return error, traceback.StackSummary.from_list(stack)


@contextmanager
def quietly() -> Iterator[None]:
    """Mute the log of fake tensors in this thread. It prints a traceback for each error, which is raised as well."""
    log, muted = logging.getLogger(fake_tensor.__name__), threading.get_ident()

    def from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != muted

    log.addFilter(from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(from_another_thread)
