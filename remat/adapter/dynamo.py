"""What remat needs from Dynamo, the front end of torch.compile: the frame being compiled, its settings, and errors.

A backend is given only a graph and its inputs. It takes private names to learn where the graph comes from.
"""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any

import torch
import torch._dynamo.config
from torch import fx, nn
from torch._dynamo.backends.distributed import SubmodCompiler
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn, skip_code
from torch._dynamo.exc import ShortenTraceback, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_compilation_metrics
from torch._functorch._aot_autograd import runtime_wrappers
from torch._guards import CompileContext

from remat import errors

# Dynamo's graph calls these two at the start and at the end of a `torch.autocast` block.
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
# Dynamo makes a function for the code after a graph break, and starts its name with this.
RESUMED = "torch_dynamo_resume_in"
# From torch 2.13, AOTAutograd marks the dynamic dimensions of its outputs with an attribute of its own.
_HAS_OWN_MARK = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
DYNAMIC_DIMENSIONS = "_dynamo_propagated_dynamic_indices" if _HAS_OWN_MARK else "_dynamo_weak_dynamic_indices"


class _Unwrapped(ShortenTraceback):
    """Dynamo wraps a backend's errors in BackendCompilerFailed, unless they have this base class."""

    first_useful_frame = None
    __init__ = Exception.__init__  # type: ignore[assignment]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self.args  # This leaves out the frames that Dynamo attaches, which cannot be pickled.


class RematError(errors.RematError, _Unwrapped):
    pass


class OptionError(errors.OptionError, _Unwrapped):
    pass


@contextmanager
def errors_unwrapped() -> Iterator[None]:
    """Let remat's errors pass through Dynamo unwrapped, so that the user can catch them by their type."""
    try:
        yield
    except errors.RematError as error:
        kinds = {errors.OptionError: OptionError, errors.RematError: RematError}
        kind = next(unwrapped for plain, unwrapped in kinds.items() if isinstance(error, plain))
        raise kind(*error.args) from None


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that Dynamo traces neither it nor anything that it calls."""
    return torch._dynamo.disable(function)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Have Dynamo compile no graph that starts in this function. It still traces the function into a caller's graph."""
    skip_code(function.__code__)


def without_wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `untraced`, which takes time in each call, for a function whose caller is untraced itself."""
    return innermost_fn(function)


def is_compiling() -> bool:
    return CompileContext.try_get() is not None


def frame_code() -> CodeType | None:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:  # The backend was called directly, and not by Dynamo.
        return None


def is_fragment(module: fx.GraphModule) -> bool:
    """Return whether a graph is only a part of its function, which a graph break or a DDP gradient bucket has split."""
    reason, code = getattr(module, "compile_subgraph_reason", None), frame_code()
    return bool(reason and reason.graph_break) or bool(code and code.co_name.startswith(RESUMED))


def ddp_piece() -> fx.Node | None:
    """Return the call of the piece that is being compiled, if DDP's buckets have cut the graph."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not SubmodCompiler.run_node.__code__:
        frame = frame.f_back
    return frame.f_locals["n"] if frame else None


def returns_to_the_caller() -> bool:
    """Return whether the graph that is being compiled ends its function, with no break or DDP bucket after it."""
    if not frame_code() or InstructionTranslator.current_tx().output.compile_subgraph_reason.graph_break:
        return False
    piece = ddp_piece()
    return piece is None or not any(node.op == "call_module" and node > piece for node in piece.graph.nodes)


def latest_obstacle() -> tuple[str, str] | None:
    """Return the latest function that Dynamo gave up on, or else the latest whose graph it broke, and the reason."""
    frames = get_compilation_metrics()[::-1]
    skipped = [(frame, frame.fail_reason) for frame in frames if frame.fail_reason]
    broken = [(frame, reason) for frame in frames for reason in sorted(frame.restart_reasons or ())]
    found = ((f"{f.co_name} ({f.co_filename}:{f.co_firstlineno})", reason) for f, reason in skipped + broken)
    return next(found, None)


def calling_modules() -> list[nn.Module]:
    """Return the modules whose forward is under way, the outermost first. Only the stack has a record of them."""
    calls = (nn.Module._call_impl.__code__, nn.Module._wrapped_call_impl.__code__)
    modules: list[nn.Module] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code in calls:
            modules.insert(0, frame.f_locals["self"])
        frame = frame.f_back
    return modules


def compiled_model(callers: list[nn.Module]) -> nn.Module | None:
    """Return the outermost of `callers` that was compiled, in place or by torch.compile's wrapper."""
    compiled = (module for module in callers if module._compiled_call_impl or isinstance(module, OptimizedModule))
    return next((module._orig_mod if isinstance(module, OptimizedModule) else module for module in compiled), None)


def frame_module() -> nn.Module | None:
    """Return the module whose method is being compiled.

    `calling_modules` misses that module if its `forward` was called directly, as PEFT does.
    """
    owner = InstructionTranslator.current_tx().f_locals.get("self") if frame_code() else None
    return owner if isinstance(owner, nn.Module) else None


def class_name(module: nn.Module) -> str:
    """Return the name of the module's class, looking through torch.compile's wrapper."""
    return type(getattr(module, "_orig_mod", module)).__name__


def compilations_left() -> int:
    """Return how many more times Dynamo will compile this frame before it runs new inputs eagerly."""
    compile_id = CompileContext.current_compile_id()
    code = frame_code()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code) if code and compile_id else []
    return torch._dynamo.config.recompile_limit - len(entries) - 1


def allowing_compilations(count: int) -> AbstractContextManager[Any]:
    """Inside, Dynamo compiles each frame at least this many times before it runs new inputs eagerly."""
    config = torch._dynamo.config
    return config.patch(
        recompile_limit=max(count, config.recompile_limit),
        accumulated_recompile_limit=max(2 * count, config.accumulated_recompile_limit),
    )


def without_cuts_at_buckets() -> AbstractContextManager[Any]:
    """Inside, Dynamo does not cut a graph where DDP's buckets of gradients end."""
    return torch._dynamo.config.patch(optimize_ddp=False)


class GraphBreak(Exception):
    """Raised when Dynamo cannot make one graph of a function. None of the function has run."""

    def __init__(self, error: TorchDynamoException) -> None:
        super().__init__()
        self.stack: list[FrameSummary] = list(getattr(error, "real_stack", None) or ())
        self.reason = str(error).strip().partition("\n\n")[0]


def call_as_one_graph(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled function, but raise `GraphBreak` where Dynamo would break its graph or run it eagerly.

    `fullgraph=True` would also have Dynamo trace `.item()` and `nonzero`, whose sizes a plan can only guess.
    """
    try:
        with torch._dynamo.error_on_graph_break(True):
            return compiled(*args, **kwargs)
    except ShortenTraceback:  # The backend has failed, and not the tracing.
        raise
    except TorchDynamoException as error:
        found = GraphBreak(error)
    raise found


@contextmanager
def sizes_may_change(tensors: Iterable[torch.Tensor], sizes: Container[int]) -> Iterator[None]:
    """Inside, Dynamo gives a symbol to each dimension of these tensors that has one of these sizes.

    The tensors get the private mark that AOTAutograd leaves on a graph's outputs. Dynamo guards on the mark of
    `maybe_mark_dynamic`, so it would compile again whenever a length happened to equal another dimension.
    """
    plain = (tensor for tensor in tensors if not tensor.is_nested and not isinstance(tensor, nn.Parameter))
    earlier = {tensor: vars(tensor).get(DYNAMIC_DIMENSIONS) for tensor in plain}
    for tensor, marked in earlier.items():
        vars(tensor)[DYNAMIC_DIMENSIONS] = {
            *(marked or ()),
            *(n for n, size in enumerate(tensor.shape) if size in sizes),
        }
    try:
        yield
    finally:
        for tensor, marked in earlier.items():
            vars(tensor).pop(DYNAMIC_DIMENSIONS, None)
            vars(tensor).update({DYNAMIC_DIMENSIONS: marked} if marked else {})


def hidden_sizes(module: fx.GraphModule) -> dict[Any, int]:
    """Return this call's value of each symbol that stands for a dimension which was given to `mark_unbacked`."""
    found: dict[Any, int] = {}
    for node in module.graph.find_nodes(op="placeholder"):
        argument, traced = node.meta.get("grapharg"), node.meta.get("example_value")
        if argument and argument.source and isinstance(traced, torch.Tensor) and not traced.is_nested:
            for dim, size in enumerate(traced.shape):
                if isinstance(size, torch.SymInt) and size.node.hint is None and size.node.expr.is_Symbol:
                    found[size.node.expr] = argument.example.size(dim)
    return found


def autocast_takes_effect(device_type: str, dtype: torch.dtype | None) -> bool:
    """Return whether autocast would be on. It turns itself off, with a warning, for an unsupported dtype or device."""
    return bool(torch.autocast(device_type, dtype)._enabled)
