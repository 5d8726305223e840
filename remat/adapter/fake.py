"""Runs a copy of a model on fake tensors, which have shapes and dtypes but no data."""

import copy
import logging
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.exc import TorchDynamoException
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode

from remat.adapter.isolation import compiling_aside
from remat.adapter.ops import tree_leaves
from remat.adapter.recorder import Recorder, open_recorder
from remat.plan.measured import Mark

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
        """Nor one to stop."""


class Fakes(fake_tensor.FakeTensorMode):
    """Fake CPU tensors. Python code that reads a number out of one gets zero, and `on_read` is told."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.on_read = on_read
        self.copied: list[torch.Tensor] = []
        self.depth = 0  # of dispatches: an op may be worked out through others, which a real kernel would not call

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

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        with self:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        return fake.requires_grad_(tensor.requires_grad)

    def copy_of(self, model: Callable[..., Any], inputs: Any) -> tuple[Callable[..., Any], Any]:
        """Copies that share no state with the originals, whose tensors may be on any device, or on none."""
        model = model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)
        memo: dict[int, Any] = {}
        with _Copying(self):
            copies = _copy_with_its_models(model, memo), copy.deepcopy(inputs, memo)
        self.copied = [value for value in memo.values() if isinstance(value, torch.Tensor)]
        return copies


class _Copying(TorchFunctionMode):
    """Makes `deepcopy` give a fake tensor for each real one."""

    def __init__(self, fakes: Fakes) -> None:
        self.fakes = fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter copies itself with `clone`.
        if func in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            return self.fakes.like(args[0])
        return func(*args, **(kwargs or {}))


def _copy_with_its_models(value: Any, memo: dict[int, Any]) -> Any:
    """Like `deepcopy`, but a function is copied too, with the modules and tensors in its globals and closure."""
    if not isinstance(value, types.FunctionType) or id(value) in memo:
        return copy.deepcopy(value, memo)
    scope, cells = dict(value.__globals__), tuple(types.CellType() for _ in value.__closure__ or ())
    # With this name, Dynamo would read the original module's globals instead of the copies.
    scope.pop("__name__", None)
    memo[id(value)] = function = types.FunctionType(value.__code__.replace(), scope, None, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__

    def copied(used: Any) -> Any:
        helper = isinstance(used, types.FunctionType) and used.__globals__ is value.__globals__
        stateful = any(isinstance(leaf, nn.Module | torch.Tensor) for leaf in tree_leaves(used))
        used = used._orig_mod if isinstance(used, OptimizedModule) else used
        return _copy_with_its_models(used, memo) if helper or stateful else used

    scope.update({name: copied(scope[name]) for name in _names_in(value.__code__) if name in scope})
    for cell, original in zip(cells, value.__closure__ or ()):
        cell.cell_contents = copied(original.cell_contents)
    return function


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


@contextmanager
def compiled_apart(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`torch.compile` with static shapes, leaving no trace on other compilations."""
    # The same as `dynamic=False`, which some versions of torch apply to all threads while the model runs.
    static = {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
    with compiling_aside(backend, suppress_errors=False, **static):
        yield torch.compile(model, backend=backend)


def original_error(error: BaseException) -> tuple[BaseException, traceback.StackSummary]:
    """What the model's own code raised, and where. Dynamo reports it inside an error of its own."""
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    while isinstance(error, TorchDynamoException) and error.__context__:
        error = error.__context__
    while isinstance(error.__cause__, Exception) and str(error).startswith("Dynamo failed to run"):
        error = error.__cause__
    return error, traceback.StackSummary.from_list(stack)


@contextmanager
def quietly() -> Iterator[None]:
    """Mutes the log of fake tensors in this thread. It has a traceback for each error, which is raised as well."""
    log, muted = logging.getLogger(fake_tensor.__name__), threading.get_ident()

    def from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != muted

    log.addFilter(from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(from_another_thread)
