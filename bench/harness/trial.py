"""Warming up, measuring and timing one way of running a workload."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

import remat
from bench.harness.methods import REMAT_METHODS, Forward
from bench.harness.results import Row
from bench.workloads.models import Workload
from remat.adapter.profiling import graphs_compiled
from remat.api.measure import measure


@dataclass
class Trial:
    """A workload with the forward that a method made of it. A step is `micro_batches` forwards and backwards."""

    workload: Workload
    forward: Forward
    uses_remat: bool = False
    micro_batches: int = 1
    step_seconds: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, workload: Workload, method: Callable[..., Forward], **options: object) -> "Trial":
        """Apply the method to a clone, and leave the workload as it is."""
        clone = workload.clone()
        return cls(clone, method(clone, **options), uses_remat=method in REMAT_METHODS)

    def warm_up(self) -> float:
        """Take steps until one compiles nothing and remat records no more of them. Returns the time of the first."""
        seconds, compiled = list[float](), None
        while compiled != graphs_compiled() or (self.uses_remat and len(seconds) < 3):
            compiled = graphs_compiled()
            seconds.append(self.time_step())
        return seconds[0]

    def figures(self, reference_flops: int | None = None) -> Row:
        """Measure a step: its peak and FLOPs, and the peak that remat predicts."""
        self.workload.model.zero_grad()
        measurement = measure(self._step)
        figures = {"peak_bytes": measurement.peak_bytes, "flops": measurement.flops}
        if reference_flops:
            figures["extra_flops"] = measurement.flops / reference_flops - 1
        if self.uses_remat:
            report = remat.report()
            figures["predicted_bytes"] = report.peak_bytes
            figures["planned_bytes"] = max(graph.plan.peak_bytes for graph in report.graphs)
            figures["predicted_seconds"] = sum(graph.plan.seconds * graph.calls for graph in report.graphs)
        return figures

    def time_step(self) -> float:
        self.workload.model.zero_grad()
        start = self._clock()
        self._step()
        return self._clock() - start

    def _step(self) -> None:
        for _ in range(self.micro_batches):
            self.workload.accumulate(self.forward)

    def _clock(self) -> float:
        if self.workload.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def time_in_turn(trials: Sequence[Trial], rounds: int) -> None:
    """Time a step of each trial in every round, back and forth, so that drift in the machine's speed hits all alike."""
    gc.collect()  # Compiling leaves garbage that would be collected inside some unlucky step.
    for index in range(rounds):
        for trial in reversed(trials) if index % 2 else trials:
            trial.step_seconds.append(trial.time_step())


def time_ratio(trial: Trial, peer: Trial) -> dict[str, float]:
    """The median and range of the ratios of steps from the same round."""
    ratios = [ours / theirs for ours, theirs in zip(trial.step_seconds, peer.step_seconds)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def forget_compiled_code() -> None:
    """Start afresh, so that no shapes, plans or budgets carry over from one set-up to the next."""
    torch.compiler.reset()
    gc.collect()
