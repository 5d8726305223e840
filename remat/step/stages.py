"""From an observed step to the stages among which a budget is shared."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch.distributed

from remat.passes.clean import results
from remat.passes.nodes import val
from remat.passes.tangents import tangents_of
from remat.plan.allot import Offer, Stage
from remat.plan.graph import Kind
from remat.step.compiled import CompiledGraph
from remat.step.outside import Event, Observed

# FSDP holds a unit's gathered parameters, the next unit's in two forms, and two buffers of gradients to reduce.
FSDP_COPIES = 5
ELEMENTWISE_TEMPORARIES = 2  # in a derivative such as that of x ** 2, which autograd works out op by op


def stages_of(observed: Observed, headrooms: Mapping[CompiledGraph, float]) -> list[Stage]:
    """`headrooms` scale this step's sizes to those that its graphs with symbolic sizes are planned for."""
    events, returned = observed.events, _returned(observed.events)
    ranks = torch.distributed.get_world_size() if observed.sharded else 1
    calls = {graph: (graph.bytes_of(Kind.OUTPUT), _tangent_bytes(graph)) for graph in set(observed.graphs)}
    stages, waiting = [], 0.0
    for event, scale in zip(reversed(events), reversed(_scales(events, headrooms))):
        if event.graph:
            outputs, taken = calls[event.graph]
            stage = Stage(event.graph, output_bytes=outputs)
        else:
            stage, taken = _uncompiled(event, scale, event is returned), int(event.result_bytes * scale)
        waiting = max(waiting - taken, 0)
        stages.append(replace(stage, gradient_bytes=event.parameter_bytes / ranks, waiting_bytes=waiting))
        waiting += event.input_gradient_bytes * scale
    inputs = _plain_input_bytes(list(calls)) if len(observed.graphs) > 1 else 0
    inputs += 0 if events[-1].graph else 2 * events[-1].result_bytes  # the loss, and the gradient that starts from it
    gathered = _gathered_bytes(observed)
    throughout = [Stage(None, Offer(inputs, inputs, inputs)), Stage(None, Offer(*[gathered] * 3), grows=False)]
    return [*throughout, *reversed(stages)]


def _returned(events: list[Event]) -> Event | None:
    """If the model goes on after its last graph, the caller is taken to hold the largest result, such as logits."""
    tail = events[max(place for place, event in enumerate(events) if event.graph) + 1 :]
    return max(tail, key=lambda event: event.result_bytes) if any(e.parameter_bytes for e in tail) else None


def _scales(events: list[Event], headrooms: Mapping[CompiledGraph, float]) -> list[float]:
    """Code next to a graph with symbolic sizes grows with it, until the first of the step's plans is outgrown."""
    scale, scales = min(headrooms.values(), default=1), [1.0] * len(events)
    calls = [place for place, event in enumerate(events) if event.graph]
    for before, place, after in zip([-1, *calls], calls, [*calls[1:], len(events)]):
        if events[place].graph in headrooms:
            scales[before + 1 : after] = [scale] * (after - before - 1)
    return scales


def _uncompiled(event: Event, scale: float, returned: bool) -> Stage:
    result, inputs = event.result_bytes * scale, event.input_gradient_bytes * scale
    held = (result if event.held or returned else 0) + event.mask_bytes * scale
    temporaries = ELEMENTWISE_TEMPORARIES * result if event.saves_inputs and inputs == result else 0
    fixed = Offer(max(result, held) + inputs, held, held + result + inputs + temporaries + event.parameter_bytes)
    return Stage(None, fixed, output_bytes=result if returned else 0)


def _tangent_bytes(graph: CompiledGraph) -> int:
    return sum(graph.choice.sizes.span_bytes(val(node)) for node in tangents_of(graph.program.joint.graph))


def _plain_input_bytes(graphs: list[CompiledGraph]) -> int:
    """Inputs such as masks, which uncompiled code may have made during the step and which autograd does not know.

    Those of one size in different graphs are taken to be the same tensor.
    """
    found: Counter[int] = Counter()
    for graph in graphs:
        program = graph.program
        gradients = results(program.joint.graph)[program.num_fwd_outputs :]
        placeholders = program.joint.graph.find_nodes(op="placeholder")
        differentiable = {node for node, gradient in zip(placeholders, gradients) if gradient is not None}
        plain = [node for node in program.inputs if not (node in differentiable or program.setting.is_parameter(node))]
        found |= Counter(graph.choice.sizes.span_bytes(val(node)) for node in plain)
    return sum(found.elements())


def _gathered_bytes(observed: Observed) -> int:
    """What FSDP takes to gather parameters and reduce gradients. Units that it keeps whole need both throughout."""
    if not observed.sharded:
        return 0
    units = [graph.parameter_bytes for graph in observed.graphs] + [event.parameter_bytes for event in observed.events]
    return FSDP_COPIES * max(units) + 2 * sum(event.resident_bytes for event in observed.events)


def outside_bytes(stages: list[Stage]) -> float:
    """What uncompiled code holds between the forward and the backward."""
    return sum(stage.fixed.held_bytes for stage in stages if stage.graph is None and stage.grows)


def outside_peak(stages: list[Stage]) -> float:
    return outside_bytes(stages) + max(stage.fixed.backward_peak_bytes for stage in stages)


def scaled(stages: list[Stage], factor: float, renamed: Mapping[Hashable, Hashable] | None = None) -> list[Stage]:
    """The same step with larger inputs, and with other graphs in its calls."""

    def grown(stage: Stage) -> Stage:
        scale = factor if stage.grows else 1
        graph = (renamed or {}).get(stage.graph, stage.graph)
        fixed = Offer(*(size * scale for size in stage.fixed[:3]))
        return Stage(graph, fixed, stage.output_bytes * scale, stage.gradient_bytes, stage.waiting_bytes * scale)

    return list(map(grown, stages))
