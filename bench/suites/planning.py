"""How long planning takes, beside PyTorch's partitioner on the same graph: `python -m bench.suites.planning`.

Times are CPU seconds from the joint graph to the forward and backward graphs. Nothing is compiled or run.
"""

import argparse
import gc
import math
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
import transformers
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from bench.workloads.models import token_batch
from remat.adapter import aot, inductor
from remat.adapter.stock import copy_of
from remat.compiler.lowered import Conditions
from remat.compiler.program import Program
from remat.compiler.setting import Setting
from remat.options import Options
from remat.plan.search.frontier import search
from remat.util.stack import with_stack_space

BUDGET = 0.2
ROUNDS = 3


class _Done(BaseException):
    """Leaves the compiler from inside the partitioner."""


def at_partition(layers: int, action: Callable[..., None]) -> None:
    """Calls `action` as a partitioner, on a narrow Llama's joint graph."""

    def partition(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        raise _Done

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return inductor.trace_with(module, inputs, {}, aot.Stages(partition, None, None, None), False)  # type: ignore[arg-type]

    config = transformers.LlamaConfig(
        num_hidden_layers=layers, hidden_size=256, intermediate_size=704, num_attention_heads=4, vocab_size=512
    )
    torch.compiler.reset()
    model = torch.compile(transformers.LlamaForCausalLM(config), backend=backend)
    try:
        model(**token_batch(512, 8, 512), use_cache=False)
    except _Done:
        return


def _remat(joint: fx.GraphModule, num_fwd_outputs: int, static: set[str]) -> None:
    """All that the backend does between the joint graph and the two graphs."""
    program = Program(joint, num_fwd_outputs, Setting(Options(), True, lambda node: node.name in static))
    candidates = program.candidates(conditions := Conditions(program.hints, is_alone=True))
    program.emit(candidates.within(int(candidates.baseline.peak_bytes * BUDGET)) or candidates.lowest(), conditions)


def measure(layers: int, with_stock: bool) -> dict[str, float]:
    """The best of a few rounds, taken in turn."""
    figures: dict[str, float] = defaultdict(lambda: math.inf)

    def note(name: str, work: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        gc.collect()
        search.cache_clear()
        start = time.process_time()
        with_stack_space(work, *args, **kwargs)  # PyTorch's too, or both times depend on the depth of the stack
        figures[name] = min(figures[name], time.process_time() - start)

    def action(joint: fx.GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **kwargs: Any) -> None:
        primals = joint.graph.find_nodes(op="placeholder")
        static = {primals[place].name for place in kwargs["static_lifetime_input_indices"]}
        figures["nodes"] = len(joint.graph.nodes)
        for _ in range(ROUNDS):
            note("seconds", _remat, copy_of(joint), num_fwd_outputs, static)
            if with_stock:
                with torch._functorch.config.patch(activation_memory_budget=BUDGET):
                    stock = min_cut_rematerialization_partition
                    note("stock", stock, copy_of(joint), inputs, num_fwd_outputs=num_fwd_outputs, **kwargs)
        if not with_stock:
            tracemalloc.start()
            _remat(joint, num_fwd_outputs, static)
            figures["bytes"] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

    with torch.compiler.config.patch(force_disable_caches=True):  # or the search would be read from disk
        at_partition(layers, action)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scaling", type=int, metavar="LAYERS", help="compare this many layers with ten times as many")
    args = parser.parse_args()
    if args.scaling:
        few, many = measure(args.scaling, False), measure(10 * args.scaling, False)
        print(
            f"{args.scaling} to {10 * args.scaling} layers: {many['seconds'] / few['seconds']:.1f} x the time "
            f"({many['seconds']:.1f} s), {many['bytes'] / few['bytes']:.1f} x the memory "
            f"({many['bytes'] / 2**20:.0f} MiB)"
        )
    else:
        found = measure(args.layers, True)
        print(
            f"{args.layers} layers, {found['nodes']} nodes: remat {found['seconds']:.1f} s, "
            f"PyTorch {found['stock']:.1f} s, ratio {found['seconds'] / found['stock']:.2f}"
        )


if __name__ == "__main__":
    main()
