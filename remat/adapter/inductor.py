"""Compiling with Inductor under remat's partitioner."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch._inductor
import torch._inductor.config
from torch import fx
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.utils import set_tracing_context_output_strides
from torch.fx.experimental.symbolic_shapes import SymExprPrinter

from remat.adapter import aot_cache
from remat.adapter.aot import Boxed, PartitionFn, allow_retained_graph, autocast_off, donating, tracing_for_remat
from remat.adapter.symbols import expression
from remat.adapter.tracing import faking
from remat.errors import OptionError


class Lower(Protocol):
    """Compiles one graph, even after compilation is over. `changes` are to Inductor's config.

    It may write over the `donated` inputs. A graph that `is_inner` is called by the one that AOTAutograd asked for.
    """

    def __call__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        changes: dict[str, Any],
        donated: Sequence[int] = (),
        is_inner: bool = False,
    ) -> Boxed: ...


CompilePass = Callable[[fx.GraphModule, Sequence[Any], Lower], Boxed]


# On a GPU, Inductor splits an expression of over 30 ops in two, and the second part then cannot write over what the
# first reads. A loss's backward would take a second copy of the logits. 50 is its own limit on a CPU.
# Inductor would decide whether to pad a product by timing it whole, so remat pads in a pass of its own.
DEFAULTS = {"realize_opcount_threshold": 50, "shape_padding": False}


def digest_of(package: Path) -> str:
    """Of all its source. In a checkout `passes` is a link, which only some versions of `rglob` follow."""
    files = sorted(filter(Path.is_file, {*package.rglob("*.py"), *(package / "passes").rglob("*.py")}))
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()


# Cached code holds what remat's hooks did to it, and the sizes that remat put on its buffers, so only the same remat
# may use it. A version number would not do: it stays the same from one commit to the next.
SOURCE_DIGEST = digest_of(Path(__file__).parents[1])


class InConfig:
    """An object in Inductor's config, which is copied and pickled into its cache keys."""

    key = ""

    def uuid(self) -> str:
        return f"remat {SOURCE_DIGEST} {self.key}"

    def __deepcopy__(self, _: object) -> "InConfig":
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self.uuid(),)


class _Partitioner(InConfig, CustomPartitionerFn):
    def __init__(self, partition: PartitionFn) -> None:
        self.partition: PartitionFn | None = partition

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        assert self.partition is not None
        return self.partition(gm, joint_inputs, **kwargs)


def config_of(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    config = {name.replace("-", "_"): value for name, value in options.items()}
    if unknown := sorted(config.keys() - set(torch._inductor.list_options())):
        raise OptionError(f"Inductor has no option {unknown[0]!r}. torch._inductor.list_options() lists them.")
    return DEFAULTS | torch._inductor.list_mode_options(mode or "default") | config


def uses_cuda_graphs(config: dict[str, Any]) -> bool:
    return bool(config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


def visible_outputs(module: fx.GraphModule) -> Sequence[int]:
    """The positions of the outputs whose strides have to be the traced ones."""
    return module.graph.output_node().meta.get("user_visible_output_idxs", ())  # type: ignore[no-any-return]


def with_output_strides(compiled: Any, traced: list[Any]) -> list[Any]:
    """Fake tensors like the `traced` outputs of a graph, with the strides that its compiled code gives them."""

    def laid_out(tensor: Any, strides: tuple[str, ...] | None) -> Any:
        if strides in (None, _strides_of(tensor)):
            return tensor
        with faking(tensor):
            return tensor.new_empty_strided(
                tensor.shape, list(map(tensor.fake_mode.shape_env.deserialize_symexpr, strides))
            )

    return list(map(laid_out, traced, compiled.output_strides))


def report_output_strides(outputs: list[Any], examples: Sequence[Any]) -> None:
    """Tells AOTAutograd, as Inductor would, so that it compiles the backward for the strides of the saved values."""
    strides = [_strides_of(output) if isinstance(output, torch.Tensor) else None for output in outputs]
    set_tracing_context_output_strides(examples, SimpleNamespace(output_strides=strides))  # type: ignore[arg-type]


def _strides_of(tensor: torch.Tensor) -> tuple[str, ...]:
    return tuple(str(s) if isinstance(s, int) else SymExprPrinter().doprint(expression(s)) for s in tensor.stride())


_waits: ContextVar[list[Callable[[], None]] | None] = ContextVar("waits", default=None)


@contextmanager
def kernels_built_in_the_background() -> Iterator[None]:
    """Inductor's workers build the kernels of one graph while the next is lowered. None of them may run inside."""
    token = _waits.set(waits := list[Callable[[], None]]())
    try:
        yield
    finally:
        _waits.reset(token)
        for wait in waits:
            wait()


def wait_for_kernels(workers: Any, scope: dict[str, Any]) -> None:
    """Generated code calls this as it is loaded."""
    if (waits := _waits.get()) is None:
        workers.wait(scope)
    else:
        waits.append(partial(workers.wait, scope))


def keep_traced_strides(forward: fx.GraphModule, positions: Sequence[int]) -> None:
    """Fixes the strides of these outputs. Near a convolution, Inductor would return a channels-last copy."""
    forward.graph.output_node().meta["user_visible_output_idxs"] = sorted({*visible_outputs(forward), *positions})


def lowering(config: dict[str, Any], **kwargs: Any) -> Lower:
    """For the compilation that is under way. `kwargs` are Inductor's, of the graph that AOTAutograd asked for."""
    contexts = TracingContext.try_get(), CompileContext.try_get()

    def lower(
        graph: fx.GraphModule,
        examples: Sequence[Any],
        changes: dict[str, Any],
        donated: Sequence[int] = (),
        is_inner: bool = False,
    ) -> Boxed:
        with (
            tracing(contexts[0]),
            compile_context(contexts[1]),
            torch._inductor.config.patch(config | changes | ({"triton.cudagraphs": False} if is_inner else {})),
            donating(donated),
            autocast_off(),
            # AOTAutograd collects the strides of its own graph's outputs, so an inner graph's must go elsewhere.
            TracingContext.report_output_strides() if is_inner else nullcontext(),
        ):
            own = {"is_backward": bool(donated)} if is_inner else kwargs  # only a backward may write over its inputs
            return torch.no_grad()(compile_fx_inner)(graph, examples, **own)

    return lower


def compile_with(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    config: dict[str, Any],
    partition: PartitionFn,
    forward: CompilePass,
    backward: CompilePass,
    inference: CompilePass,
    with_an_entry: bool = False,
) -> Callable[..., Any]:
    """`with_an_entry`, AOTAutograd makes an entry of its cache for the result, and does not save it."""

    def compile_one(graph: fx.GraphModule, examples: Sequence[Any], **kwargs: Any) -> Any:
        allow_retained_graph()
        compile_ = inference if kwargs.get("is_inference") else backward if kwargs.get("is_backward") else forward
        compiled = compile_(graph, examples, lowering(config, **kwargs))
        return aot_cache.for_an_entry(compiled, compile_ is not inference) if with_an_entry else compiled

    return _compile_fx(module, inputs, config, partition, compile_one, with_an_entry)


def trace_with(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    config: dict[str, Any],
    partition: PartitionFn,
    forward: Callable[[fx.GraphModule], Boxed],
    backward: Callable[[fx.GraphModule], Boxed],
) -> Callable[..., Any]:
    """Like `compile_with`, with Inductor's decompositions and passes up to the partitioner, but generates no code."""

    def compile_one(graph: fx.GraphModule, _: Sequence[Any], **kwargs: Any) -> Any:
        allow_retained_graph()
        return (backward if kwargs.get("is_backward") else forward)(graph)

    return _compile_fx(module, inputs, config, partition, compile_one)


def _compile_fx(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    config: dict[str, Any],
    partition: PartitionFn,
    compile_one: Callable[..., Any],
    with_an_entry: bool = False,
) -> Callable[..., Any]:
    partitioner = _Partitioner(partition)
    try:
        with tracing_for_remat(), aot_cache.making_entries() if with_an_entry else nullcontext():
            patches = config | {"custom_partitioner_fn": partitioner}
            return compile_fx(module, inputs, inner_compile=compile_one, config_patches=patches)  # type: ignore
    finally:
        partitioner.partition = None  # Inductor's caches of config values may keep the object
