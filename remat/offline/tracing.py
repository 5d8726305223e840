"""Traces a model on fake tensors, and turns what the backend saw into plain graphs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from remat.capture import fates_of, gradient_records, trained_records
from remat.offline.fake_step import FakeStep, OnJoint
from remat.offline.request import Request
from remat.offline.step import Tiling
from remat.offline.trace import PEAK_BITS, GraphFacts, Obstacles, Outline, Trace
from remat.plan.allot import uncompiled_bytes
from remat.plan.select import Choice
from remat.step import reports
from remat.step.graph import CompiledGraph
from remat.step.observe import ObservedStep
from remat.util.units import size_text

GPU_NOTE = (
    "Traced without a GPU, with CUDA's autocast rules and fused attention. The workspaces of cuDNN, cuBLAS and "
    "attention are approximate, and times come from nominal rates. For exact sizes, capture a step on the GPU."
)


class FreshTrace(Trace):
    """One that still has torch's graphs."""

    def __init__(self, fake: FakeStep) -> None:
        step = fake.observe()
        self.compiled = step.graphs
        # Under FSDP2 a graph keeps its gradients in any loop. It is their shards that are added up or consumed.
        self.fates = [{} if fake.groups else fates_of(graph, step.gradients) for graph in step.graphs]
        super().__init__(_outline(fake, step), fake.request.device, self._tiling, self._obstacles)

    def _tiling(self, number: int, tiling: int) -> Tiling | None:
        graph = self.compiled[number]
        if not (variant := graph.program.candidates(graph.sizes).variant(tiling)):
            return None
        return Tiling(
            replace(variant, finest=None), trained_records(graph, graph.program.lowered[tiling], self.fates[number])
        )

    def _obstacles(self, number: int) -> Obstacles:
        self._tiling(number, 1)  # they are found as tiles are
        return [self.compiled[number].program.left_whole(2**bits // 2) for bits in range(PEAK_BITS)]

    def emit(self, choices: Mapping[int, Choice]) -> None:
        """Raises what the backend would as it wrote these plans out, such as for a recomputation's dtype."""
        for number, choice in choices.items():
            if choice.plan != self.compiled[number].choice.plan:
                self.compiled[number].program.emit(choice, barriers=True)


def traced(model: Callable[..., Any], inputs: Any, request: Request, on_joint: OnJoint | None = None) -> FreshTrace:
    return FreshTrace(FakeStep(model, inputs, request, on_joint))


def _outline(fake: FakeStep, step: ObservedStep) -> Outline:
    graphs = list(map(_facts, step.graphs))
    unmet = fake.coordinator.unmet_overrides(step.graphs)
    notes = [*fake.notes, *(note for note in unmet if not any(note in graph.notes for graph in graphs))]
    if len(step.calls) > 1 and (held := uncompiled_bytes(step.stages)):
        notes.append(f"Uncompiled code takes up to {size_text(held)}, which the step's peaks include.")
    notes += [f"{line} reads a tensor's value, which was taken to be zero." for line in dict.fromkeys(fake.reads)]
    return Outline(
        graphs,
        step.stages,
        [record for stage in enumerate(step.parameters) for record in gradient_records(*stage)],
        fake.resident_bytes,
        fake.trained,
        fake.groups.layout(len(step.stages), fake.returned_bytes) if fake.groups else None,
        sum(output.bytes for graph in step.calls for output in graph.wide_outputs if not output.why_not_lazy),
        [*notes, *[GPU_NOTE] * (fake.request.device.type == "cuda")],
    )


def _facts(graph: CompiledGraph) -> GraphFacts:
    notes, advice = reports.graph_notes(graph), reports.graph_report(graph).advice
    graph.program.released = frozenset(graph.frame.trained)
    if_released, graph.program.released = reports.graph_notes(graph), frozenset()
    return GraphFacts(graph.frame.name, notes, if_released, advice)
