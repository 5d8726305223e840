"""Sets Inductor's options, traces with it under remat's partitioner, and captures CUDA graphs as it does.

Inductor has no public way to stop before it generates code, or to capture a function that it did not compile.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch._functorch.config
import torch._inductor
import torch._inductor.config
from torch import fx
from torch._inductor import compile_fx as compile_fx_module
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomPartitionerFn

from remat.adapter import aot_cache
from remat.adapter.aot import Boxed, PartitionFn, Stages, tracing_for_remat
from remat.errors import OptionError

# On a GPU, Inductor splits an expression of over 30 ops in two, and the second part then cannot write over what the
# first reads. A loss's backward would take a second copy of the logits. Inductor's own limit on a CPU is 50.
# Inductor would decide whether to pad a product by timing it whole, so remat pads in a pass of its own.
DEFAULTS = {"realize_opcount_threshold": 50, "shape_padding": False}
# Inductor would build a test program for each set of vector instructions, for longer than a block takes to compile.
# Every compiler that can build torch's headers has these two sets, and Inductor still tests their extensions.
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch._inductor.config.cpp.vec_isa_ok is None:
    DEFAULTS["cpp.vec_isa_ok"] = True


def digest_of(package: Path) -> str:
    """Return a hash of a package's source.

    In a checkout `passes` is a link, which only some versions of `rglob` follow.
    """
    files = sorted(filter(Path.is_file, {*package.rglob("*.py"), *(package / "passes").rglob("*.py")}))
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()


# Cached code holds what remat's passes added to it, so only the same remat may use it. A version number would not do,
# since it stays the same from one commit to the next.
SOURCE_DIGEST = digest_of(Path(__file__).parents[1])


class InConfig:
    """The base of remat's objects in Inductor's config, which Inductor copies, and pickles into its cache keys."""

    def uuid(self) -> str:
        return f"remat {SOURCE_DIGEST}"

    def __deepcopy__(self, _: object) -> "InConfig":
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self.uuid(),)


class _Partitioner(InConfig, CustomPartitionerFn):
    def __init__(self, partition: PartitionFn) -> None:
        self.partition: PartitionFn | None = partition

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        assert self.partition is not None
        # AOTAutograd would go on to look for the ops that take tokens of effects. The graphs that remat returns are one
        # call each, and have no such ops. Inductor has set this flag for one compilation, and puts it back.
        torch._functorch.config.unlift_effect_tokens = False
        return self.partition(gm, joint_inputs, **kwargs)


def config_of(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the changes to Inductor's config for torch.compile's `mode` and `options`, over remat's defaults."""
    config = {name.replace("-", "_"): value for name, value in options.items()}
    if unknown := sorted(config.keys() - set(torch._inductor.list_options())):
        raise OptionError(f"Inductor has no option {unknown[0]!r}. torch._inductor.list_options() lists them.")
    return DEFAULTS | torch._inductor.list_mode_options(mode or "default") | config


def uses_cuda_graphs(config: dict[str, Any]) -> bool:
    return bool(config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


def tunes_products(config: dict[str, Any]) -> bool:
    names = ("max_autotune", "max_autotune_gemm")
    return any(config.get(name, getattr(torch._inductor.config, name)) for name in names)


def trace_with(
    module: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any], stages: Stages, with_an_entry: bool = False
) -> Callable[..., Any]:
    """Trace with Inductor's decompositions and its passes up to the partitioner, and generate no code.

    If `with_an_entry` is true, AOTAutograd makes an entry of its cache for the result, and does not save it.
    """

    def compile_one(graph: fx.GraphModule, _: Sequence[Any], **kwargs: Any) -> Any:
        is_inference = kwargs.get("is_inference")
        compiled = (
            stages.inference if is_inference else stages.backward if kwargs.get("is_backward") else stages.forward
        )(graph)
        return aot_cache.for_an_entry(compiled, not is_inference) if with_an_entry else compiled

    partitioner = _Partitioner(stages.partition)
    try:
        with tracing_for_remat(), aot_cache.making_entries() if with_an_entry else nullcontext():
            patches = config | {"custom_partitioner_fn": partitioner}
            return compile_fx(module, inputs, inner_compile=compile_one, config_patches=patches)  # type: ignore
    finally:
        partitioner.partition = None  # Inductor's caches of config values may keep the partitioner alive.


def as_cuda_graph(
    function: Boxed, static: Sequence[int], mutated: Sequence[int], device: torch.device, phase: str
) -> Boxed:
    """Have a function captured and replayed as Inductor's are. The `static` inputs keep their addresses.

    `phase` is "forward", "backward" or "inference".
    """
    # torch wants a stack trace, or None, for each output. It reads this list only after the first run has filled it.
    traces: list[str | None] = []

    def run(inputs: list[Any]) -> Any:
        outputs = function(inputs)
        traces[:] = [None] * len(outputs)
        return outputs

    kind: dict[str, Any] = {
        "is_backward": phase == "backward",
        "is_inference": phase == "inference",
        "stack_traces": traces,
    }
    return compile_fx_module.cudagraphify(
        run, static, device_index=device.index, mutated_input_idxs=tuple(mutated), **kind
    )
