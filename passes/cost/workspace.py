"""Finds what an op allocates beyond its results, by running it once on made-up tensors or else by an estimate."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx

from remat.adapter.ops import is_higher_order, is_operator, op_name, tree_leaves
from remat.adapter.probe import allocated_by
from remat.adapter.rng import run_and_save_rng_state, run_with_rng_state, state_bytes
from remat.adapter.symbols import Symbolic
from remat.passes.cost import work
from remat.passes.cost.estimates import estimate
from remat.passes.cost.masks import selection_bytes, selects_by_mask
from remat.passes.cost.scratch import Contents, Scratch, ScratchCall, depends_on_values, may_run, varied_contents
from remat.passes.fx.nodes import (
    bodies_of,
    is_getitem,
    is_tensor,
    storage_root,
    tensors_involved,
    tensors_of,
    val,
    viewed,
)
from remat.passes.fx.sizes import Sizes
from remat.runtime.loops import LOOP

# Any op may be run in this many bytes, which is less than the CUDA allocator reserves for one tensor of 2 MiB.
ALWAYS_AFFORDABLE = 16 * 2**20
# This should cover a model's distinct calls at several sizes. Each entry is only a few numbers.
MEASUREMENTS_CACHED = 8192


class Usage(NamedTuple):
    """The memory that one call of an op takes."""

    workspace: int
    # If the op was measured, this has the bytes of each tensor that it returned. Fake tensors sometimes get those
    # wrong.
    result_bytes: tuple[int, ...] = ()
    result_strides: tuple[tuple[int, ...], ...] = ()


class Workspaces:
    """The workspaces of one graph's ops.

    An op is run only if it fits in `affordable` bytes, since a larger one may be tiled and never run whole.
    """

    def __init__(self, hints: Sizes, pure: Collection[str], inductor: bool, run_ops: bool, for_a_gpu: bool) -> None:
        """`hints` are the sizes of the call being compiled. `run_ops` is False where there is no device."""
        self.hints, self.pure, self.inductor = hints, pure, inductor
        self.for_a_gpu = for_a_gpu  # Estimates are then a GPU's, whatever device the tensors are on.
        self.affordable = ALWAYS_AFFORDABLE if run_ops else None
        self.smallest_deferred = math.inf
        self.out_of_memory: set[str] = set()  # These ops were affordable, and yet ran out of memory.
        self._measurements: dict[tuple[ScratchCall, torch.device], Usage | None] = {}

    def are_unchanged(self) -> bool:
        """Measure the ops again, and return whether they take what they took before.

        A cached program may come from another machine, or from a run with other threads or less memory.
        """
        with suppress(MemoryError):
            same = (_measured(*key, _settings()) == usage for key, usage in self._measurements.items())
            return not self.out_of_memory and all(same)
        return False

    def allow(self, size: int) -> bool:
        """Raise `affordable` to `size`. Return whether an op that was too large to run now fits."""
        if self.affordable is None or size <= self.affordable:
            return False
        self.affordable, any_fits = size, self.smallest_deferred <= size
        self.smallest_deferred = math.inf if any_fits else self.smallest_deferred
        return any_fits

    def usage(self, node: fx.Node, sizes: Sizes, is_called: bool = False) -> Usage:
        """Return the memory that an op takes at these sizes.

        `is_called` says that Inductor's code has turned out to call the op's own kernel, and not to generate one.
        """
        if node.target is LOOP:
            return Usage(0)  # Its bodies are planned by themselves.
        if node.target in (run_and_save_rng_state, run_with_rng_state):
            usage = self.usage(_unwrapped(node), sizes, is_called)
            # A replay may put the generator's present state aside.
            aside = state_bytes(node.args[1], tensors_of(node)[0].device) if node.target is run_with_rng_state else 0
            return usage._replace(workspace=usage.workspace + aside)
        if is_higher_order(node.target):
            # The bodies of flex attention are scalar functions that are inlined into its kernel.
            bodies = [] if "flex" in op_name(node.target) else bodies_of(node, node.graph.owning_module)
            return Usage(max((self._body_bytes(body, sizes) for body in bodies), default=0))
        if self.inductor and not is_called and not work.calls_a_library(node):
            return Usage(0)
        if selects_by_mask(node):
            return Usage(selection_bytes(node, sizes))
        if self.affordable is not None and may_run(node, tensors_involved(node), self.pure):
            if sizes != self.hints and self._never_takes_any(node):
                return Usage(0)
            if measured := self._measure(node, sizes):
                return measured
            if sizes != self.hints and (measured := self._measure(node, self.hints)):
                growth = max(sizes.span_bytes(t) / max(self.hints.span_bytes(t), 1) for t in tensors_involved(node))
                return Usage(int(measured.workspace * growth))
        return Usage(estimate(node, sizes, self.for_a_gpu))

    def _never_takes_any(self, node: fx.Node) -> bool:
        """Return whether an op is known to have no workspace at any size.

        A CPU's fp32 product only copies an operand that BLAS cannot read, and the layout decides that at every size.
        """
        if op_name(node.target) not in ("aten.mm", "aten.addmm") or not val(node).is_cpu:
            return False
        measured = self._measure(node, self.hints) if val(node).dtype is torch.float32 else None
        return measured is not None and not measured.workspace

    def _body_bytes(self, body: fx.GraphModule, sizes: Sizes) -> int:
        """Return an upper bound for a subgraph: all the values that it does not return, plus its largest workspace."""
        made = [n for n in body.graph.nodes if n.op == "call_function" and not viewed(n) and not is_getitem(n)]
        inner = [tensor for n in made if all(u.op != "output" for u in n.users) for tensor in tensors_of(n)]
        workspaces = (self.usage(n, sizes).workspace for n in made if tensors_of(n))
        return sum(map(sizes.span_bytes, inner)) + max(workspaces, default=0)

    def _measure(self, node: fx.Node, sizes: Sizes) -> Usage | None:
        """Return the most that an op takes when it is run on zeros and, if its numbers matter, on varied ones."""
        if not sizes.is_one_call([*tensors_involved(node), *map(val, node.all_input_nodes)]):
            return None
        runs = (False, True) if depends_on_values(node, self.pure) else (False,)
        found = [usage for varied in runs if (usage := self._run(node, sizes, varied))]
        if not found:
            return None
        largest = max(found, key=lambda each: sum(each.result_bytes))
        return largest._replace(workspace=max(each.workspace for each in found))

    def _run(self, node: fx.Node, sizes: Sizes, varied: bool) -> Usage | None:
        if (size := _probe_bytes(node, sizes, varied)) > (self.affordable or 0):
            self.smallest_deferred = min(self.smallest_deferred, size)
            return None

        def describe(argument: fx.Node) -> Any:
            value = val(argument)
            if not isinstance(value, torch.Tensor):
                return sizes(value) if isinstance(value, torch.SymInt) else 1.0 if isinstance(value, Symbolic) else None
            shape, stride = sizes.shape(value), tuple(map(sizes, value.stride()))
            contents = varied_contents(node, value) if varied else Contents.ZEROS
            return Scratch(shape, stride, value.dtype, value.device, contents, value.is_conj(), value.is_neg())

        call = ScratchCall(node.target, fx.map_arg(node.args, describe), fx.map_arg(node.kwargs, describe))
        key = call, tensors_involved(node)[0].device
        try:
            usage = _measured(*key, _settings())
        except MemoryError:
            self.out_of_memory.add(op_name(node.target))
            return None
        if sizes == self.hints:  # A restart compares these. Those at other sizes would pile up without end.
            self._measurements[key] = usage
        return usage


def _probe_bytes(node: fx.Node, sizes: Sizes, varied: bool) -> int:
    """Return the memory that is needed to run an op once, which is that of its results and its largest input.

    Any plan with the op takes as much, unless that input is one of the graph's. On a CPU those are left out, since
    zeros that are only read take no memory. Varied numbers do take memory, so with them every input counts.
    """
    if varied:
        return sum(map(sizes.span_bytes, tensors_involved(node)))
    inputs = [n for n in node.all_input_nodes if is_tensor(n)]
    real = [val(n) for n in inputs if not (val(n).is_cpu and storage_root(n).op == "placeholder")]
    return sum(map(sizes.span_bytes, tensors_of(node))) + max(map(sizes.span_bytes, real), default=0)


def _settings() -> tuple[int, ...]:
    """Return torch's settings that choose a kernel or size its scratch space, which on a CPU is per thread."""
    cudnn = torch.backends.cudnn
    return torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()


@lru_cache(maxsize=MEASUREMENTS_CACHED)
def _measured(call: ScratchCall, device: torch.device, settings: tuple[int, ...]) -> Usage | None:
    """Run a call and return its usage, or None if it fails. A lack of memory raises, and so is not cached.

    `settings` is there only to be in the cache's key.
    """
    strides: list[tuple[int, ...]] = []
    try:
        found = allocated_by(lambda: call.prepare(strides), device)
    except (RuntimeError, OSError, IndexError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError | OSError) or "can't allocate memory" in str(error):
            raise MemoryError from None
        return None  # Made-up numbers are not valid input for every op.
    return found and Usage(found[0], tuple(found[1]), tuple(strides))


def _unwrapped(node: fx.Node) -> fx.Node:
    """Return a node for the random op inside a call that saves or replays its generator's state."""
    args = node.args[1:] if is_operator(node.args[1]) else node.args
    inner = fx.Graph().call_function(args[0])  # type: ignore[arg-type]
    kwargs = {name: value for name, value in node.kwargs.items() if name != "gpu"}
    # Setting these directly keeps the node from becoming a user of its inputs.
    inner._args, inner._kwargs, inner.meta = args[1:], kwargs, node.meta
    inner._input_nodes = dict.fromkeys(other for other in tree_leaves((args[1:], kwargs)) if isinstance(other, fx.Node))
    return inner
