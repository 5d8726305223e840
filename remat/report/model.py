"""What a report holds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from remat.plan.check import Playback, check
from remat.plan.graph import Action, Graph, Kind, Plan


@dataclass(frozen=True)
class GraphReport:
    """One compiled graph and its plan."""

    name: str
    graph: Graph = field(repr=False)
    plan: Plan = field(repr=False)
    baseline: Plan = field(repr=False)  # nothing recomputed, on `baseline_graph`
    baseline_graph: Graph = field(repr=False)  # differs from `graph` where that is tiled
    frontier: Callable[[], list[Plan]] = field(repr=False)
    peak_bytes: int  # under Inductor, from the allocations in its code
    budget_bytes: int | None
    device: str  # the name of the profile that priced it
    calls: int = 1  # in one step
    notes: tuple[str, ...] = ()

    @property
    def baseline_peak_bytes(self) -> int:
        return self.baseline.peak_bytes

    @property
    def flops(self) -> int:
        """With nothing recomputed."""
        return sum(op.flops for op in self.baseline_graph.ops)

    @property
    def extra_flops(self) -> int:
        ran = sum(self.graph.ops[i].flops for action, i in self.plan.steps if action in (Action.RUN, Action.RERUN))
        return max(ran - self.flops, 0)

    @cached_property
    def playback(self) -> Playback:
        return check(self.graph, self.plan)

    def live_at_peak(self) -> Counter[str]:
        """Bytes by module, with gradients, outputs and workspace apart."""
        playback, graph = self.playback, self.graph
        live: Counter[str] = Counter(workspace=playback.workspace[playback.peak_time])
        for instance in playback.live_at(playback.peak_time):
            if instance.value is None:
                live["generator states"] += instance.bytes
            elif instance.held:
                live["gradients" if graph.values[instance.value].kind is Kind.GRADIENT else "outputs"] += instance.bytes
            elif instance.value in graph.producer:
                op = graph.ops[graph.producer[instance.value]]
                live[op.module or op.target or op.name] += instance.bytes
            else:
                live["copies of inputs"] += instance.bytes
        return +live


@dataclass(frozen=True)
class Report:
    """A step: its graphs, and the figures of all their calls together."""

    graphs: tuple[GraphReport, ...]
    peak_bytes: int
    baseline_peak_bytes: int
    budget_bytes: int | None
    notes: tuple[str, ...] = ()

    @property
    def extra_flops(self) -> float:
        """FLOPs spent on recomputation, as a share of the step's FLOPs without it."""
        total = sum(graph.flops * graph.calls for graph in self.graphs)
        return sum(graph.extra_flops * graph.calls for graph in self.graphs) / total if total else 0.0
