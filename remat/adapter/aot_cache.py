"""The parts of AOTAutograd's cache that remat uses: its key, its guards, and the run time of a compiled graph.

remat keeps the entries itself. torch's are found by the graph alone, and a hit would skip the partitioner, so
there would be no joint graph to plan.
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

TORCHS_OWN = {"aten", "prims", "inductor", "profiler", "_c10d_functional", "_c10d_functional_autograd"}  # namespaces
# torch does not know that these depend only on their arguments and on what the key has.
CACHEABLE = (
    "torch.amp.autocast_mode._enter_autocast",
    "torch.amp.autocast_mode._exit_autocast",
    "remat.passes.fx.libraries._dequantize_and_multiply",
)


class NotCacheable(Exception):
    pass


def key_of(module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]) -> str:
    """Of Dynamo's graph, and of all that tracing it reads from its inputs and from torch's settings."""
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
            for part in parts[1:]:  # torch checks only the outermost
                check_cacheable(part)
            key, _ = compile_fx.autograd_cache_key(module, inputs, ignore_shape_env=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # as torch does: a key can fail in many ways
        raise NotCacheable(error) from error
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    attention += cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()  # type: ignore[assignment]
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, foreign
    casts = [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    ranges = [(size.node.hint, _shape_env().bound_sympy(size.node.expr)) for size in _sizes(inputs)]
    return repr((key, attention, libraries, casts, ranges, _sharing(inputs)))


def _foreign_results(parts: list[fx.GraphModule], inputs: Sequence[Any]) -> list[object]:
    """Returns what tracing learns from custom ops: the layouts of their results.

    It raises if tracing would run any more of their code, or a subclass's. Neither a version nor a digest of the source
    tells what such code does, since it may read any setting, or be registered from elsewhere.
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
    """Tracing runs a kernel for autograd even where there is no gradient. That of `custom_op` then does nothing."""
    keys = (DispatchKey.Autograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA, DispatchKey.Functionalize)
    has_own_kernel = any(map(op.has_kernel_for_dispatch_key, keys)) and op.name() not in OPDEFS
    return has_own_kernel or op._can_decompose() or op in decomposition_table or op in select_decomp_table()


def _sharing(inputs: Sequence[Any]) -> list[object]:
    """Which inputs share memory, and where in it they lie."""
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
    """What has been assumed of their sizes so far."""
    return AOTAutogradCache.generate_guards_expression(SimpleNamespace(forward_symints=_sizes(inputs)))  # type: ignore[arg-type]


def assume(guards: str | None, inputs: Sequence[Any]) -> bool:
    """Adds them to this compilation's, if they hold."""
    sizes = _sizes(inputs)
    holds = _shape_env().evaluate_guards_expression
    return not guards or bool(holds(guards, [size.node.hint for size in sizes]) and holds(guards, sizes))


@contextmanager
def making_entries() -> Iterator[None]:
    marked = torch._inductor.config.unsafe_marked_cacheable_functions | dict.fromkeys(CACHEABLE, "")
    with (
        torch._functorch.config.patch(enable_autograd_cache=True, autograd_cache_allow_custom_autograd_functions=True),
        torch._inductor.config.patch(unsafe_marked_cacheable_functions=marked),
    ):
        yield


class _Unsaved:
    """As a graph's key, it has AOTAutograd make an entry, and then give up saving it."""

    def __reduce__(self) -> Any:
        raise BypassAOTAutogradCache("remat keeps this entry itself")


def for_an_entry(compiled: Boxed, has_backward: bool) -> Boxed:
    """What to give AOTAutograd while its cache is on. Without a backward, a graph gets no entry."""
    wrapper = boxed(lambda inputs: compiled(inputs))
    vars(wrapper).update(_fx_graph_cache_key=_Unsaved() if has_backward else None)
    return wrapper


@dataclass
class _Given:
    """Takes the place of a graph that an entry would load."""

    backward_state_indices: list[int]
    num_symints_saved_for_bw_: int
    compiled: Boxed | None = None

    def load(self, _: object) -> Boxed | None:
        return self.compiled

    def post_compile(self, compiled: Boxed, _: object) -> Boxed:
        return compiled


def entry_of(compiled: Any) -> Any:
    """All that AOTAutograd runs around the forward and the backward."""
    if not (serialize := getattr(compiled, "serialize", None)):
        raise pickle.PicklingError("AOTAutograd has made no entry")
    entry = serialize()
    if entry.runtime_metadata.tokens:  # AOTAutograd edits such graphs after the partitioner
        raise pickle.PicklingError("it has effects")
    backward = _Given(entry.compiled_bw.backward_state_indices, entry.compiled_bw.num_symints_saved_for_bw_)
    texts = dict.fromkeys(f"aot_{graph}_graph_str" for graph in ("joint", "forward", "backward"))
    return replace(entry, compiled_fw=None, compiled_bw=backward, serialized_bw_module=None, **texts)


def compiled_from(
    entry: Any, inputs: Sequence[Any], forward: Boxed, backward: Boxed, backward_module: Callable[[], fx.GraphModule]
) -> Callable[..., Any]:
    """`backward_module` is for compiled autograd, which traces it."""
    TracingContext.get().fw_metadata = entry.runtime_metadata
    entry.compiled_fw = replace(entry.compiled_bw, compiled=boxed(lambda inputs: forward(inputs)))
    entry.compiled_bw.compiled = untraced(backward)
    entry.serialized_bw_module = SimpleNamespace(deserialize=backward_module)
    compiled = entry.wrap_post_compile(list(inputs), entry.sanitized_aot_config, {})
    return untraced(lambda *args: compiled(list(args)))
