"""From an observed step to the stages among which a budget is shared."""

from dataclasses import replace

import torch.distributed

from remat.passes.nodes import val
from remat.passes.tangents import tangents_of
from remat.plan.allot import Offer, Stage
from remat.plan.graph import Kind
from remat.step.compiled import CompiledGraph
from remat.step.outside import Event, Observed

# FSDP holds a unit's gathered parameters, the next unit's in two forms, and two buffers of gradients to reduce.
FSDP_COPIES = 5


def stages_of(observed: Observed) -> list[Stage]:
    """Sizes are scaled from this step's to the largest that its plans are made for."""
    graphs, events = observed.graphs, observed.events
    scale = min(graph.headroom for graph in graphs)
    ranks = torch.distributed.get_world_size() if observed.sharded else 1
    last_call = max(place for place, event in enumerate(events) if event.graph)
    tail = events[last_call + 1 :]
    # The largest result after the last graph is taken to be one that the caller holds, as it does logits.
    returned = max(tail, key=lambda e: e.result_bytes) if tail and any(e.parameter_bytes for e in tail) else None
    stages, waiting = [], 0.0
    for event in reversed(events):
        result = event.result_bytes * scale
        waiting = max(waiting - (_tangent_bytes(event.graph) if event.graph else result), 0)
        stage = _call(event.graph) if event.graph else _uncompiled(event, scale, event is returned)
        resident = event.resident_bytes if observed.sharded else 0
        fixed = Offer(*(size + resident for size in stage.fixed[:3]))
        left = stage.left_bytes + event.parameter_bytes / ranks
        stages.append(replace(stage, fixed=fixed, left_bytes=left, waiting_bytes=waiting))
        waiting += event.input_gradient_bytes * scale
    throughout = sum(map(_plain_input_bytes, dict.fromkeys(graphs))) if len(graphs) > 1 else 0
    if observed.sharded:
        throughout += FSDP_COPIES * max(max(e.parameter_bytes for e in events), *(g.input_bytes for g in graphs))
    return [Stage(None, Offer(throughout, throughout, throughout)), *reversed(stages)]


def _call(graph: CompiledGraph) -> Stage:
    return Stage(graph.place, left_bytes=graph.bytes_of(Kind.OUTPUT))


def _uncompiled(event: Event, scale: float, returned: bool) -> Stage:
    result, inputs = event.result_bytes * scale, event.input_gradient_bytes * scale
    held = result if event.held or returned else 0
    fixed = Offer(result + inputs, held, held + result + inputs + event.parameter_bytes)
    return Stage(None, fixed, left_bytes=result if returned else 0)


def _tangent_bytes(graph: CompiledGraph) -> int:
    return sum(graph.choice.sizes.span_bytes(val(node)) for node in tangents_of(graph.program.joint.graph))


def _plain_input_bytes(graph: CompiledGraph) -> int:
    """Inputs such as masks, which uncompiled code may have made during the step and which autograd does not know."""
    program, sizes = graph.program, graph.choice.sizes
    gradients = program.joint.graph.output_node().args[0][program.num_fwd_outputs :]  # type: ignore[index]
    placeholders = program.joint.graph.find_nodes(op="placeholder")
    differentiable = {node for node, gradient in zip(placeholders, gradients) if gradient is not None}
    plain = [node for node in program.inputs if node not in differentiable and not program.setting.is_parameter(node)]
    return sum(sizes.span_bytes(val(node)) for node in plain)


def outside_bytes(stages: list[Stage]) -> float:
    return sum(stage.fixed.held_bytes for stage in stages if stage.graph is None)


def scaled(stages: list[Stage], factor: float) -> list[Stage]:
    """The same step with larger inputs. What stages leave behind is mostly gradients, which do not grow."""

    def grown(stage: Stage) -> Stage:
        fixed = Offer(*(size * factor for size in stage.fixed[:3]))
        return replace(stage, fixed=fixed, waiting_bytes=stage.waiting_bytes * factor)

    return list(map(grown, stages))
