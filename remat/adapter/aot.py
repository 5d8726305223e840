"""Drives AOTAutograd, and answers questions about the joint graph of a forward and a backward that it traces.

AOTAutograd calls the forward's inputs *primals*, and the gradients of the forward's outputs *tangents*. torch has no
public way to tell such nodes apart or to split a joint graph, so this module uses its partitioner's own helpers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch.fx._lazy_graph_module import _LazyGraphModule

from remat.adapter.version import TORCH

# A boxed function takes its inputs in a list, which it may empty to free them early.
Boxed = Callable[[list[Any]], Any]
PartitionFn = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]

# Before 2.13 the autograd engine holds the tangents until the whole backward graph has run.
TANGENTS_ARE_FREED = TORCH >= (2, 13)
# This key of a node's meta marks a tensor that a custom Function keeps as an attribute of its ctx. Autograd does not
# check such a tensor for edits.
UNCHECKED = "saved_tensor_with_no_vc_check"

must_be_in_forward = partitioners._must_be_in_forward
must_be_in_backward = partitioners._must_be_in_backward
# The public `torch.autocast` turns autocast off for only one type of device at a time.
autocast_off = torch._C._DisableAutocast


def is_backward_input(node: fx.Node) -> bool:
    return (
        partitioners._is_tangent(node)
        or partitioners._is_bwd_seed_offset(node)
        or partitioners._is_backward_state(node)
    )


def traced_in_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_forward"


def traced_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def is_nested_region(joint: fx.GraphModule) -> bool:
    """Return whether the graph is the body of a `nested_compile_region`, which is partitioned before its caller."""
    return any(node.name in ("primals_0", "tangents_0") for node in joint.graph.find_nodes(op="placeholder"))


def input_position(node: fx.Node) -> int | None:
    """Return the position of the traced function's argument that a primal is, or is a part of."""
    description = node.meta.get("desc")
    while not isinstance(description, descriptors.PlainAOTInput | None):
        description = getattr(description, "base", None) or getattr(description, "base_of", None)
    return None if description is None else description.idx


def static_positions(module: fx.GraphModule) -> list[int]:
    """Return the positions of the arguments of Dynamo's graph that keep their addresses, as buffers do."""
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return [position for position, node in inputs if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")]


def _whole(description: Any) -> Any:
    """Return the description of the subclass that an input or an output is a part of, or else its own."""
    while type(description).__name__.startswith("Subclass"):
        description = description.base
    return description


def _output_descriptions(graph: fx.Graph) -> list[Any]:
    return list(map(_whole, graph.output_node().meta.get("desc", ())))


def mutated_after_the_graph(joint: fx.GraphModule) -> list[fx.Node]:
    """Return the primals whose new value the forward returns, for AOTAutograd to write back."""
    outputs = _output_descriptions(joint.graph)
    mutated = {output.mutated_input for output in outputs if isinstance(output, descriptors.InputMutationAOTOutput)}
    return [node for node in joint.graph.find_nodes(op="placeholder") if _whole(node.meta.get("desc")) in mutated]


def outputs_of_tangents(joint: fx.GraphModule, num_fwd_outputs: int) -> dict[str, int]:
    """Map each tangent's name to the number of its output, as the graph's autograd node counts outputs."""
    returned = dict.fromkeys(_output_descriptions(joint.graph)[:num_fwd_outputs])
    outputs = [output for output in returned if isinstance(output, descriptors.DifferentiableAOTOutput)]
    inputs = {node.name: _whole(node.meta.get("desc")) for node in joint.graph.find_nodes(op="placeholder")}
    return {name: outputs.index(d.output) for name, d in inputs.items() if isinstance(d, descriptors.TangentAOTInput)}


def inputs_of_gradients(joint: fx.GraphModule, num_fwd_outputs: int) -> dict[int, int]:
    """Map each gradient's position among the backward's results to the number of its input.

    Inputs are numbered as the graph's autograd node counts them.
    """
    tensors = (n for n in joint.graph.find_nodes(op="placeholder") if isinstance(n.meta.get("val"), torch.Tensor))
    given = dict.fromkeys(_whole(node.meta.get("desc")) for node in tensors)
    numbers = {d: n for n, d in enumerate(d for d in given if isinstance(d, descriptors.DifferentiableAOTInput))}
    outputs = enumerate(_output_descriptions(joint.graph)[num_fwd_outputs:])
    return {position: numbers[d.grad_of] for position, d in outputs if isinstance(d, descriptors.GradAOTOutput)}


def is_plain_tangent(node: fx.Node) -> bool:
    """Return whether a placeholder is the gradient of one ordinary tensor that the traced function returns."""
    description = node.meta.get("desc")
    return isinstance(description, descriptors.TangentAOTInput) and isinstance(
        description.output, descriptors.PlainAOTOutput
    )


def has_subclasses(joint: fx.GraphModule) -> bool:
    found = [node.meta.get("desc") for node in joint.graph.find_nodes(op="placeholder")]
    return any(isinstance(description, descriptors.SubclassGetAttrAOTInput) for description in found)


def has_plain_inputs(joint: fx.GraphModule) -> bool:
    """Return whether every input of the graph is a tangent or one whole argument of the traced function.

    If so, each of the backward's results is the gradient of one argument.
    """
    found = [node.meta.get("desc") for node in joint.graph.find_nodes(op="placeholder")]
    return all(
        isinstance(description, descriptors.PlainAOTInput | descriptors.TangentAOTInput) for description in found
    )


def split(
    joint: fx.GraphModule, backward: set[fx.Node], saved: list[fx.Node], num_fwd_outputs: int
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the forward graph and the backward graph, which gets the nodes in `backward`. Nodes keep their order."""
    for node in joint.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            node.meta["partitioner_tag"] = "must_be_in_backward" if node in backward else "must_be_in_forward"
    sizes = [node for node in saved if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)]
    objects = [node for node in saved if TORCH >= (2, 13) and partitioners.is_opaque_node(node)]
    tensors = [node for node in saved if node not in sizes and node not in objects]
    extra = [objects] if objects else []
    modules = partitioners._extract_fwd_bwd_modules(joint, tensors, sizes, *extra, num_fwd_outputs=num_fwd_outputs)
    for node in (node for module in modules for node in module.graph.nodes):
        if (tag := node.meta.get("partitioner_tag", "")).startswith("must_be_in_") and not node.is_impure(False):
            node.meta["partitioner_tag"] = tag.replace("must_be_in_", "is_")
    return modules


@contextmanager
def tracing_for_remat() -> Iterator[None]:
    """Apply the settings of AOTAutograd that every one of remat's traces needs."""
    with torch._functorch.config.patch(
        enable_autograd_cache=False,  # A hit would skip the partitioner, which is where remat gets the joint graph.
        enable_remote_autograd_cache=False,
        # This matches eager, where code that ran with autocast off has its backward in fp32 too.
        backward_pass_autocast="off",
        force_non_lazy_backward_lowering=True,  # A cache entry needs both graphs.
        # AOTAutograd refuses `retain_graph` unless it has looked for saved tensors that the backward may write over. It
        # finds none here, since the graphs that it is given save no tensors.
        donated_buffer=True,
    ):
        yield


def boxed(function: Boxed) -> Boxed:
    """Mark a function so that AOTAutograd passes its inputs in one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


class Stages(NamedTuple):
    """The callbacks that AOTAutograd calls as it compiles.

    A graph with a backward goes through the first three, and any other graph only through `inference`.
    """

    partition: PartitionFn
    forward: Callable[[fx.GraphModule], Boxed]
    backward: Callable[[fx.GraphModule], Boxed]
    inference: Callable[[fx.GraphModule], Boxed]


def trace_with(module: fx.GraphModule, inputs: Sequence[Any], stages: Stages) -> Callable[..., Any]:
    """Trace Dynamo's graph with AOTAutograd alone, without Inductor's decompositions, and return what runs it."""
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: stages.forward(graph),
        bw_compiler=lambda graph, _: stages.backward(graph),
        inference_compiler=lambda graph, _: stages.inference(graph),
        partition_fn=stages.partition,
        keep_inference_input_mutations=True,
    )
    # Without this flag FX drops a random op whose result is unused, which shifts every later draw.
    with tracing_for_remat(), torch._inductor.config.patch(fallback_random=True):
        return compiler(module, inputs)


def module_of(owner: torch.nn.Module | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """Return a module that generates its Python code only if it is run. A public `GraphModule` always does."""
    return _LazyGraphModule(owner, graph)
