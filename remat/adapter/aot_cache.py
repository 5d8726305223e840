"""The parts of AOTAutograd's cache that remat uses: its key, its guards, and the code that runs around a graph.

remat keeps the entries itself. torch finds its own by the graph alone, and a hit would skip the partitioner, so there
would be no joint graph to plan. torch has no public way to make or load an entry.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._functorch._aot_autograd.autograd_cache import (
    AOTAutogradCache,
    BypassAOTAutogradCache,
    check_cacheable,
    should_use_local_autograd_cache,
)
from torch._guards import TracingContext
from torch._inductor import codecache, compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from remat.adapter.aot import Boxed, boxed, tracing_for_remat
from remat.adapter.dynamo import untraced
from remat.adapter.ops import is_fake, tree_leaves

# Ops in these namespaces are torch's own, and any other is a custom op.
TORCHS_OWN = {"aten", "prims", "inductor", "profiler", "_c10d_functional", "_c10d_functional_autograd"}
# These functions depend only on their arguments and on what the key covers, but torch does not know that.
CACHEABLE = (
    "torch.amp.autocast_mode._enter_autocast",
    "torch.amp.autocast_mode._exit_autocast",
    "remat.adapter.tracing.interpolate_undecomposed",
    "remat.passes.fx.libraries._dequantize_and_multiply",
)


class NotCacheable(Exception):
    pass


def key_of(module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> str:
    """Return a key that covers Dynamo's graph, and all that tracing reads from its inputs and torch's settings.

    Raise `NotCacheable`, with the reason, if no key could cover that.
    """
    if not hasattr(compile_fx, "autograd_cache_key"):
        raise NotCacheable("this torch gives no key for a graph")
    if not should_use_local_autograd_cache() or torch._functorch.config.bundled_autograd_cache:
        raise NotCacheable("AOTAutograd's cache is off")
    if [*module.parameters(), *module.buffers()] or hasattr(module, "saved_tensors_hooks_pack_0"):
        raise NotCacheable("it has parameters or hooks of its own")
    if any(hasattr(value, "device_mesh") for value in inputs):
        raise NotCacheable("it has a DTensor, whose ops depend on the rank")
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    foreign = _foreign_results(parts, inputs)
    try:
        with tracing_for_remat(), torch._inductor.config.patch(config), making_entries():
            if codecache.resolve_pre_grad_pass_timing() == "early":
                raise NotCacheable("a pass may rewrite it first")
            for part in parts[1:]:  # torch checks only the outermost graph.
                check_cacheable(part)
            key, _ = compile_fx.autograd_cache_key(module, inputs, ignore_shape_env=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # Making a key can fail in many ways, and torch also catches them all.
        raise NotCacheable(error) from error
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    attention += cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()  # type: ignore[assignment]
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, foreign
    casts = [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    ranges = [(size.node.hint, _shape_env().bound_sympy(size.node.expr)) for size in _sizes(inputs)]
    return repr((key, attention, libraries, casts, ranges, _sharing(inputs)))


def _foreign_results(parts: list[fx.GraphModule], inputs: Sequence[Any]) -> list[object]:
    """Return the layouts of the results of custom ops, which is all that tracing may learn from such ops.

    Raise `NotCacheable` if tracing would run any more of their code, or a subclass's. Neither a version nor a digest of
    the source tells what such code does, since it may read any setting, or be registered from elsewhere.
    """
    for value in filter(is_traceable_wrapper_subclass, inputs):
        if type(value).__module__.partition(".")[0] != "torch":
            raise NotCacheable(f"tracing runs the code of {type(value).__name__}")
    layouts: list[object] = []
    for node in (node for part in parts for node in part.graph.nodes):
        op = node.target
        if isinstance(op, OpOverload | OpOverloadPacket) and str(op).partition(".")[0] not in TORCHS_OWN:
            results = [t for t in tree_leaves(node.meta.get("example_value")) if isinstance(t, torch.Tensor)]
            overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
            if any(tensor.requires_grad for tensor in results) or any(map(_is_traced_through, overloads)):
                raise NotCacheable(f"tracing runs the backward or the body of {op}")
            layouts += [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in results]
    return layouts


def _is_traced_through(op: OpOverload) -> bool:
    """Return whether tracing runs an op's own code: a decomposition, or a kernel for autograd or functionalization.

    Tracing runs a kernel for autograd even where there is no gradient. The one that `torch.library.custom_op` registers
    then does nothing, so it does not count.
    """
    keys = (DispatchKey.Autograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA, DispatchKey.Functionalize)
    has_own_kernel = any(map(op.has_kernel_for_dispatch_key, keys)) and op.name() not in OPDEFS
    return has_own_kernel or op._can_decompose() or op in decomposition_table or op in select_decomp_table()


def _sharing(inputs: Sequence[Any]) -> list[object]:
    """Describe which inputs share memory, and where in that memory each lies."""
    plain = [t for t in inputs if type(t) in (torch.Tensor, torch.nn.Parameter) or is_fake(t)]
    first: dict[int, int] = {}
    return [
        (first.setdefault(storage._cdata, len(first)), storage.nbytes(), tensor.storage_offset())
        for tensor in plain
        if tensor.layout is torch.strided and (storage := tensor.untyped_storage()) is not None
    ]


def _shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def _sizes(inputs: Sequence[Any]) -> list[torch.SymInt]:
    return AOTAutogradCache._filter_backed_symints(inputs)


def guards_on(inputs: Sequence[Any]) -> str | None:
    """Return, as a Python expression, what has been assumed so far of the inputs' sizes."""
    return AOTAutogradCache.generate_guards_expression(SimpleNamespace(forward_symints=_sizes(inputs)))  # type: ignore[arg-type]


def assume(guards: str | None, inputs: Sequence[Any]) -> bool:
    """Return whether the guards hold for these inputs, and if so add them to the compilation that is under way."""
    sizes = _sizes(inputs)
    holds = _shape_env().evaluate_guards_expression
    return not guards or bool(holds(guards, [size.node.hint for size in sizes]) and holds(guards, sizes))


@contextmanager
def making_entries() -> Iterator[None]:
    """Turn AOTAutograd's cache on, also for graphs that call custom Functions or the functions in `CACHEABLE`."""
    marked = torch._inductor.config.unsafe_marked_cacheable_functions | dict.fromkeys(CACHEABLE, "")
    with (
        torch._functorch.config.patch(enable_autograd_cache=True, autograd_cache_allow_custom_autograd_functions=True),
        torch._inductor.config.patch(unsafe_marked_cacheable_functions=marked),
    ):
        yield


class _Unsaved:
    """An unpicklable key for a compiled graph, with which AOTAutograd makes an entry but does not save it."""

    def __reduce__(self) -> Any:
        raise BypassAOTAutogradCache("remat keeps this entry itself")


def for_an_entry(compiled: Boxed, has_backward: bool) -> Boxed:
    """Wrap a compiled graph so that AOTAutograd makes a cache entry for it, unless it has no backward."""
    wrapper = boxed(lambda inputs: compiled(inputs))
    vars(wrapper).update(_fx_graph_cache_key=_Unsaved() if has_backward else None)
    return wrapper


@dataclass
class _Given:
    """A stand-in for a graph that a cache entry would load. It returns a function that remat has compiled."""

    backward_state_indices: list[int]
    num_symints_saved_for_bw_: int
    compiled: Boxed | None = None

    def load(self, _: object) -> Boxed | None:
        return self.compiled

    def post_compile(self, compiled: Boxed, _: object) -> Boxed:
        return compiled


def entry_of(compiled: Any) -> Any:
    """Return a compiled graph's cache entry, with only what AOTAutograd runs around the forward and the backward."""
    if not (serialize := getattr(compiled, "serialize", None)):
        raise pickle.PicklingError("AOTAutograd has made no entry")
    entry = serialize()
    if entry.runtime_metadata.tokens:  # AOTAutograd edits such graphs after the partitioner has run.
        raise pickle.PicklingError("it has effects")
    backward = _Given(entry.compiled_bw.backward_state_indices, entry.compiled_bw.num_symints_saved_for_bw_)
    texts = dict.fromkeys(f"aot_{graph}_graph_str" for graph in ("joint", "forward", "backward"))
    return replace(entry, compiled_fw=None, compiled_bw=backward, serialized_bw_module=None, **texts)


def compiled_from(
    entry: Any, inputs: Sequence[Any], forward: Boxed, backward: Boxed, backward_module: Callable[[], fx.GraphModule]
) -> Callable[..., Any]:
    """Return the function that runs `forward` and `backward` inside the wrappers of a cache entry.

    `backward_module` returns the backward as a graph, for compiled autograd to trace.
    """
    TracingContext.get().fw_metadata = entry.runtime_metadata
    entry.compiled_fw = replace(entry.compiled_bw, compiled=boxed(lambda inputs: forward(inputs)))
    entry.compiled_bw.compiled = untraced(backward)
    entry.serialized_bw_module = SimpleNamespace(deserialize=backward_module)
    compiled = entry.wrap_post_compile(list(inputs), entry.sanitized_aot_config, {})
    return untraced(lambda *args: compiled(list(args)))
