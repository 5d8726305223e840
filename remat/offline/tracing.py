"""Traces a model on fake tensors, and turns what the backend saw into plain graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from remat.capture import first_calls, gradient_records, kept_stages, trained_records, uses_of
from remat.compiler.program import Variants
from remat.offline.fake_step import FakeStep, OnJoint
from remat.offline.request import Request
from remat.offline.step import TracedTiling
from remat.offline.trace import PEAK_BITS, GraphFacts, Obstacles, Outline, Trace
from remat.plan.stages import uncompiled_bytes
from remat.plan.step import Choices
from remat.step import reports
from remat.step.events import order_of
from remat.step.graph import PlannedCall
from remat.step.history import KnownStep
from remat.step.running import Forecast
from remat.util.units import size_text

GPU_NOTE = (
    "Traced without a GPU, with CUDA's autocast rules and fused attention. The workspaces of cuDNN, cuBLAS and "
    "attention are approximate, and times are predicted. For exact sizes, capture a step on the GPU."
)


class FreshTrace(Trace):
    """A trace that was just made and not read from the cache, so it still has torch's graphs."""

    def __init__(self, fake: FakeStep) -> None:
        known = fake.observe()
        forecast, gradients = fake.coordinator.planner.settled(known), fake.coordinator.job.gradients
        self.calls = first_calls(forecast)  # This has the first call of each graph, by the graph's number.
        # Under FSDP2 a graph keeps its gradients in any loop. It is their shards that are added up or consumed.
        self.uses = {n: {} if fake.groups else uses_of(call.graph, gradients) for n, call in self.calls.items()}
        super().__init__(_outline(fake, forecast, known), fake.request.device, self._tiling, self._obstacles)

    def _variants(self, number: int) -> Variants:
        return self.calls[number].graph.program.variants(self.calls[number].conditions)

    def _tiling(self, number: int, tiling: int) -> TracedTiling | None:
        if not (lowered := self._variants(number).lowered(tiling)):
            return None
        call = self.calls[number]
        variant = replace(lowered.at(call.conditions), finest=None, nearby=None)
        return TracedTiling(variant, trained_records(call, lowered, self.uses[number]))

    def _obstacles(self, number: int) -> Obstacles:
        self._tiling(number, 1)  # The obstacles are found by the search for tiles, which this runs.
        return [self._variants(number).left_whole(2**bits // 2) for bits in range(PEAK_BITS)]

    def link(self, choices: Choices) -> None:
        """Build the code for these plans, to raise any error that the backend would, as for a recomputation's dtype."""
        for number, (variant, plan) in {(self.outline.stages[index].graph, c) for index, c in choices.items()}:
            assert number is not None
            conditions = self.calls[number].conditions
            lowered = self.calls[number].graph.program.lowered(conditions, variant.number)
            lowered.schedule(plan, conditions).backward(False, False)


def traced(
    model: Callable[..., Any], inputs: Any, request: Request, on_joint: OnJoint | None, notes: Sequence[str]
) -> FreshTrace:
    step = FakeStep(model, inputs, request, on_joint)
    step.notes += notes
    return FreshTrace(step)


def _outline(fake: FakeStep, forecast: Forecast, known: KnownStep) -> Outline:
    graphs, stages = list(map(_facts, first_calls(forecast).values())), kept_stages(forecast, known)
    unmet = fake.coordinator.unmet_overrides(known.graphs)
    notes = [*fake.notes, *(note for note in unmet if not any(note in graph.notes for graph in graphs))]
    notes += fake.by_blocks.strategy.notes if fake.by_blocks else ()
    if len(forecast.calls) > 1 and (held := uncompiled_bytes(stages)):
        notes.append(f"Uncompiled code takes up to {size_text(held)}, which the step's peaks include.")
    notes += [f"{line} reads a tensor's value, which was taken to be zero." for line in dict.fromkeys(fake.reads)]
    return Outline(
        graphs,
        stages,
        order_of(known.events),
        gradient_records(known),
        fake.resident_bytes,
        fake.trained,
        fake.groups.layout(len(stages), fake.returned_bytes) if fake.groups else None,
        sum(output.bytes for call in known.latest for output in call.graph.wide_outputs if not output.why_not_lazy),
        [*notes, *[GPU_NOTE] * (fake.request.device.type == "cuda")],
    )


def _facts(call: PlannedCall) -> GraphFacts:
    released = replace(call, conditions=call.conditions._replace(released=frozenset(call.graph.frame.trained)))
    return GraphFacts(
        call.graph.frame.name, reports.graph_notes(call), reports.graph_notes(released), reports.advice(call)
    )
