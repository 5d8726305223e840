"""Traces a joint graph, runs it op by op, and compares it with a tiled one."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable

import pytest
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from remat.passes.analysis.legality import Replay, find_legality
from remat.passes.analysis.overrides import Overrides
from remat.passes.fx.editing import copy_of
from remat.passes.fx.nodes import ADDS_IN_PLACE
from remat.passes.tiling.variants import Tiling, Tilings

aten = torch.ops.aten
HIDDEN, WIDE = 16, 2100  # 132 rows of 2100 floats are just over the 1 MiB below which nothing is tiled.


def hint(size) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size


class Captured(BaseException):
    """An exception that leaves the compiler as soon as the joint graph exists."""


class Capture(CustomPartitionerFn):
    def __call__(self, joint, inputs, *, num_fwd_outputs, **_):
        raise Captured(joint, num_fwd_outputs)

    def uuid(self):
        return None


class Tiled:
    """A tiling whose loops run their bodies op by op, as they were written."""

    def __init__(self, tiling: Tiling):
        self.tiling, self.descriptions = tiling, tiling.descriptions
        self.bodies: dict[fx.Node, list[fx.GraphModule]] = {}

    @functools.cached_property
    def joint(self) -> fx.GraphModule:
        module, copies = copy_of(self.tiling.rewritten.joint)
        for call in self.tiling.rewritten.calls:
            count = self.tiling.counts[call.region.seed]
            tiles = call.template.tiles(count)
            bodies = {tile: call.template.written(tile) for tile in dict.fromkeys(tiles.values())}
            runs = {position: functools.partial(self._run, bodies[tile]) for position, tile in tiles.items()}
            key = dataclasses.replace(call.layout, count=count, bodies=runs).registered()
            copies[call.node].update_arg(0, key)
            self.bodies[copies[call.node]] = list(bodies.values())
        return module

    def _run(self, body, arguments):
        with self.counter or contextlib.nullcontext():
            results = self.interpreter(body).run(*arguments)
        for result, node in zip(results, body.graph.output_node().args[0]):
            if node.meta.get(ADDS_IN_PLACE):
                arguments[list(body.graph.nodes).index(node.args[0])].copy_(result)
        self.flops += self.counter.get_total_flops() if self.counter else 0
        return results

    interpreter, counter, flops = fx.Interpreter, None, 0

    def nodes(self, backward=None) -> list[fx.Node]:
        """Return the graph's nodes, including those of its loops' bodies."""
        outer = [n for n in self.joint.graph.nodes if n.op != "output" and backward in (None, n.meta["remat_backward"])]
        return [n for node in outer for n in (node, *(n for b in self.bodies.get(node, ()) for n in b.graph.nodes))]


@dataclasses.dataclass
class Joint:
    module: fx.GraphModule
    outputs: int
    inputs: list
    hoists: bool = False  # The gradients of weights may be made in the forward.

    def tilings(self, frozen: Callable[[fx.Node], bool] = lambda node: False):
        def restrictions(module):
            parameters = set(module.graph.find_nodes(op="placeholder"))
            return find_legality(module, self.outputs, parameters, (), Replay()), Overrides()

        return Tilings(self.module, self.outputs, hint, frozen, restrictions, self.hoists)

    def variants(self, **options):
        tilings = self.tilings(**options)
        return (Tiled(tiling) for scheme in tilings.schemes for tiling in tilings.of(scheme))

    def in_four_tiles(self) -> "Tiled":
        return next(itertools.islice(self.variants(), 1, None))

    def finest(self) -> "Tiled":
        return list(self.variants())[-1]

    def arguments(self, tensors=None) -> list:
        """Return a value for every placeholder: the given sizes and tensors, and then random tangents."""
        tensors = list(tensors or self.inputs)
        values = [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]
        fakes = [value for value in values if isinstance(value, torch.Tensor)]
        sizes = {str(fake): real for pair in zip(fakes, tensors) for fake, real in zip(pair[0].shape, pair[1].shape)}
        generator = torch.Generator().manual_seed(1)
        for fake in fakes[len(tensors) :]:
            tensors.append(
                torch.randn([sizes.get(str(size), size) for size in fake.shape], generator=generator).to(fake.dtype)
            )
        return [tensors.pop(0) if isinstance(value, torch.Tensor) else sizes[str(value)] for value in values]


def trace(function, inputs, dialect, dynamic=False) -> Joint:
    real = []

    def backend(module, example_inputs):
        real.extend(each.detach() for each in example_inputs if isinstance(each, torch.Tensor))
        if dialect == "inductor":
            return compile_fx(module, example_inputs, config_patches={"custom_partitioner_fn": Capture()})
        return aot_autograd(fw_compiler=None, partition_fn=Capture(), keep_inference_input_mutations=True)(
            module, example_inputs
        )

    torch.compiler.reset()
    with pytest.raises(Captured) as captured, torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    module, outputs = captured.value.args
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        late = any(source.meta["remat_backward"] for source in node.all_input_nodes)
        node.meta["remat_backward"] = late or node.meta.get("partitioner_tag") == "is_backward"
    return Joint(module, outputs, real)


def run(module, arguments, interpreter=fx.Interpreter) -> list:
    torch.manual_seed(0)
    results = interpreter(module).run(*arguments, enable_io_processing=False)
    return [result for result in results if result is not None]


class CheckedInterpreter(fx.Interpreter):
    """An interpreter that checks every node's metadata against what really happens."""

    def run_node(self, node):
        real, fake = super().run_node(node), node.meta.get("val")
        if node.op == "call_function" and isinstance(real, torch.Tensor):
            assert isinstance(node.meta["remat_backward"], bool)
            assert (real.dtype, layout(real)) == (fake.dtype, layout(fake)), node
            for source in node.all_input_nodes:
                assert node.meta["remat_backward"] or not source.meta["remat_backward"], node
                if isinstance(self.env[source], torch.Tensor):
                    assert aliases(real, self.env[source]) == aliases(fake, source.meta["val"]), node
        return real


def layout(tensor) -> list:
    pairs = [(hint(size), hint(stride)) for size, stride in zip(tensor.shape, tensor.stride())]
    return [(size, stride * (size > 1)) for size, stride in pairs]


def aliases(first, second) -> bool:
    return StorageWeakRef(first.untyped_storage()) == StorageWeakRef(second.untyped_storage())


def relative_error(actual, expected) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


def assert_same_results(joint, tiling, tensors=None, tolerance=1e-5):
    arguments = joint.arguments(tensors)
    tiling.interpreter = fx.Interpreter if tensors else CheckedInterpreter
    actual = run(tiling.joint, arguments, tiling.interpreter)
    for tiled, untiled in zip(actual, run(joint.module, arguments), strict=True):
        assert (tiled.dtype, layout(tiled)) == (untiled.dtype, layout(untiled))
        assert relative_error(tiled, untiled) <= tolerance


def full_size_values(tiling, rows=120) -> list[fx.Node]:
    """Return the nodes that allocate about as much as the untiled wide value."""
    return [
        node
        for node in tiling.nodes()
        if node.op == "call_function"
        and isinstance(value := node.meta["val"], torch.Tensor)
        and hint(value.numel()) >= rows * WIDE
        and not any(
            torch.is_tensor(source.meta["val"]) and aliases(value, source.meta["val"])
            for source in node.all_input_nodes
        )
    ]


def flops(module, arguments) -> int:
    with FlopCounterMode(display=False) as counter:
        run(module, arguments)
    return counter.get_total_flops()


def tiled_flops(tiling, arguments) -> int:
    """Return a tiling's FLOPs. A counter does not look inside an op, so the loops' bodies have their own."""
    tiling.counter, tiling.flops = FlopCounterMode(display=False), 0
    return flops(tiling.joint, arguments) + tiling.flops
