"""What remat needs from Dynamo, the front end of torch.compile: the frame being compiled, its guards, and errors."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch._dynamo.config
from torch import fx, nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.exc import ShortenTraceback
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_compilation_metrics
from torch._guards import CompileContext, Guard, Source, TracingContext

from remat import errors

enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
RESUMED = "torch_dynamo_resume_in"  # starts the name of the function that Dynamo makes for the code after a graph break
# A cache entry counts towards the recompile limit only if the frame's locals hold the live objects in its
# `id_matched_objs`. No local has this name, so a weak reference to any live object under it stops the entry counting.
RETIRED = "<no local>"


class _Unwrapped(ShortenTraceback):
    """Dynamo wraps a backend's errors in BackendCompilerFailed, unless they have this base class."""

    first_useful_frame = None
    __init__ = Exception.__init__  # type: ignore[assignment]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self.args  # without the frames that Dynamo attaches, which cannot be pickled


class RematError(errors.RematError, _Unwrapped):
    pass


class OptionError(errors.OptionError, _Unwrapped):
    pass


class BudgetError(errors.BudgetError, _Unwrapped):
    pass


@contextmanager
def errors_unwrapped() -> Iterator[None]:
    """Lets remat's errors pass through Dynamo, so that the user can catch them by their type."""
    try:
        yield
    except errors.RematError as error:
        kinds = {errors.BudgetError: BudgetError, errors.OptionError: OptionError, errors.RematError: RematError}
        kind = next(unwrapped for plain, unwrapped in kinds.items() if isinstance(error, plain))
        raise kind(*error.args) from None


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.disable(function)


def without_wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Undoes `untraced`, which takes time in each call, for a function whose caller is untraced itself."""
    return innermost_fn(function)


def is_compiling() -> bool:
    return CompileContext.try_get() is not None


def frame_code() -> CodeType | None:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:  # the backend was called directly
        return None


def is_fragment(module: fx.GraphModule) -> bool:
    """Whether a graph is only a part of its function, which a graph break or a DDP gradient bucket has split."""
    reason, code = getattr(module, "compile_subgraph_reason", None), frame_code()
    return bool(reason and reason.graph_break) or bool(code and code.co_name.startswith(RESUMED))


def latest_obstacle() -> tuple[str, str] | None:
    """The latest function that Dynamo gave up on, or else broke, and its reason."""
    frames = get_compilation_metrics()[::-1]
    skipped = [(frame, frame.fail_reason) for frame in frames if frame.fail_reason]
    broken = [(frame, reason) for frame in frames for reason in sorted(frame.restart_reasons or ())]
    found = ((f"{f.co_name} ({f.co_filename}:{f.co_firstlineno})", reason) for f, reason in skipped + broken)
    return next(found, None)


def calling_modules() -> list[nn.Module]:
    """The modules whose forward is under way, the outermost first."""
    calls = (nn.Module._call_impl.__code__, nn.Module._wrapped_call_impl.__code__)
    modules: list[nn.Module] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code in calls:
            modules.insert(0, frame.f_locals["self"])
        frame = frame.f_back
    return modules


def compiled_model(callers: list[nn.Module]) -> nn.Module | None:
    """The outermost of them that was compiled, in place or by torch.compile's wrapper."""
    compiled = (module for module in callers if module._compiled_call_impl or isinstance(module, OptimizedModule))
    return next((module._orig_mod if isinstance(module, OptimizedModule) else module for module in compiled), None)


def frame_module() -> nn.Module | None:
    """The module whose method is being compiled. It is no caller if its `forward` was called directly, as PEFT does."""
    owner = InstructionTranslator.current_tx().f_locals.get("self") if frame_code() else None
    return owner if isinstance(owner, nn.Module) else None


def class_name(module: nn.Module) -> str:
    """The name of the module's class, looking through torch.compile's wrapper."""
    return type(getattr(module, "_orig_mod", module)).__name__


def retirement() -> Callable[[], None]:
    """Returns a function that stops the code now being compiled from counting towards the recompile limit."""
    code, compile_id = frame_code(), CompileContext.current_compile_id()

    def retire() -> None:
        for entry in torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code) if code else ():
            if entry.compile_id == compile_id:
                entry.guard_manager.id_matched_objs[RETIRED] = weakref.ref(retirement)

    return retire


def compilations_left() -> int:
    """How many more times Dynamo will compile this frame before it runs new inputs eagerly."""
    compile_id = CompileContext.current_compile_id()
    code = frame_code()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code) if code and compile_id else []
    marks = [entry.guard_manager.id_matched_objs.get(RETIRED) for entry in entries]
    done = sum(mark is None or mark() is None for mark in marks)
    return torch._dynamo.config.recompile_limit - done - 1


def allowing_compilations(count: int) -> AbstractContextManager[Any]:
    """Inside, Dynamo compiles each frame at least this many times before it runs new inputs eagerly."""
    return torch._dynamo.config.patch(recompile_limit=max(count, torch._dynamo.config.recompile_limit))


class UnbackedInput(NamedTuple):
    """A dimension given to `mark_unbacked`. Dynamo hides its size, and puts no guard on it."""

    size: int
    source: Source
    dim: int

    def guard_at_most(self, bound: int) -> None:
        dim, reason = self.dim, f"remat planned for {self.source.name}.size()[{self.dim}] <= {bound}"

        def install(builder: Any, guard: Guard) -> None:
            def holds(value: object) -> bool:
                return isinstance(value, torch.Tensor) and value.ndim > dim and value.size(dim) <= bound

            builder.get_guard_manager(guard).add_lambda_guard(holds, [reason], None)

        TracingContext.get().guards_context.dynamo_guards.add(Guard(self.source, install))


def unbacked_inputs(module: fx.GraphModule) -> dict[Any, UnbackedInput]:
    """The graph's input dimensions that were given to `mark_unbacked`, keyed by the symbol for each size."""
    found: dict[Any, UnbackedInput] = {}
    for node in module.graph.find_nodes(op="placeholder"):
        argument, traced = node.meta.get("grapharg"), node.meta.get("example_value")
        if argument and argument.source and isinstance(traced, torch.Tensor) and not traced.is_nested:
            for dim, size in enumerate(traced.shape):
                if isinstance(size, torch.SymInt) and size.node.hint is None and size.node.expr.is_Symbol:
                    found[size.node.expr] = UnbackedInput(argument.example.size(dim), argument.source, dim)
    return found


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Adds a guard to the frame being compiled: Dynamo reuses the code only while `holds` returns true."""

    def install(builder: Any, _: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], None)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))


def autocast_takes_effect(device_type: str, dtype: torch.dtype | None) -> bool:
    """Autocast switches itself off, with a warning, for a dtype or a device that it cannot serve."""
    return bool(torch.autocast(device_type, dtype)._enabled)
