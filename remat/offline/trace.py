"""What tracing finds out about a step. It holds for any budget, optimizer, loop and number of cards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from remat.offline.loop import Parameter
from remat.offline.sharding import Layout, sharded
from remat.offline.step import GradientPolicy, PlainGraph, PlainStep, TracedTiling
from remat.plan.candidates import Choice
from remat.plan.cost.devices import Device
from remat.plan.stages import Moment, Stage
from remat.serialize.schema import GradientsRecord

# These are notes on the values that cannot be tiled. Which values deserve a note depends on the plan's peak, so there
# is a list for each power of two.
Obstacles = Sequence[Sequence[str]]
PEAK_BITS = 64


@dataclass(frozen=True)
class GraphFacts:
    name: str
    notes: Sequence[str]
    notes_if_released: Sequence[str]  # These replace `notes` if the loop frees any of the graph's gradients early.
    advice: Sequence[str]


@dataclass(frozen=True)
class Outline:
    """All that a trace knows of a step, except for its graphs' ops and values."""

    graphs: Sequence[GraphFacts]
    stages: Sequence[Stage]
    order: Sequence[Moment]
    gradients: Sequence[GradientsRecord]
    resident_bytes: int  # This and `trained` leave out the parameters that are in `layout`.
    trained: Sequence[Parameter]
    layout: Layout | None
    lazy_bytes: int  # The outputs that could be lazy take this much.
    notes: Sequence[str]


@dataclass
class Trace:
    """A traced step. Tilings take time to make, so each is made when it is first asked for."""

    outline: Outline
    device: Device
    tiling: Callable[[int, int], TracedTiling | None]  # This takes the graph's number and the tiling's.
    obstacles: Callable[[int], Obstacles]

    @cached_property
    def _whole(self) -> PlainStep:
        outline = self.outline
        graphs: dict[int, PlainGraph] = {number: _TracedGraph(self, number) for number in range(len(outline.graphs))}
        sizes = outline.resident_bytes, outline.trained
        return PlainStep(graphs, outline.stages, outline.gradients, *sizes, outline.notes, outline.order)

    def gpus(self, asked_for: int | None) -> int:
        return asked_for or (self.outline.layout.gpus if self.outline.layout else 1)

    def step(self, gpus: int | None) -> PlainStep:
        layout = self.outline.layout
        return sharded(self._whole, layout, self.gpus(gpus)) if layout else self._whole


class _TracedGraph(PlainGraph):
    def __init__(self, trace: Trace, number: int) -> None:
        self.facts, self.obstacles = trace.outline.graphs[number], cache(partial(trace.obstacles, number))
        super().__init__(self.facts.name, trace.device, partial(trace.tiling, number))

    def notes(self, choice: Choice, policy: GradientPolicy, wants_tiles: bool) -> tuple[list[str], list[str]]:
        untiled = self.tiling(0)
        notes = self.facts.notes_if_released if untiled and self.released(untiled, policy) else self.facts.notes
        bits = min(choice.plan.peak_bytes.bit_length(), PEAK_BITS - 1)
        obstacles = self.obstacles()[bits] if wants_tiles else ()
        return [*notes, *obstacles], [*obstacles, *self.facts.advice]
