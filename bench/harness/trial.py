"""A trial warms up, measures and times one way of running a workload."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from bench.harness.methods import REMAT_METHODS, Forward
from bench.harness.results import Row
from bench.harness.stock import graphs_compiled
from bench.workloads.models import Workload
from remat.api.measure import measure

SEED = 1
SETTLING_STEPS = 3


@dataclass
class Trial:
    """A trial has a workload and the forward that a method made of it. Its step runs each micro-batch."""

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

    def warm_up(self) -> None:
        """Take steps until one compiles nothing, and until remat has settled on its plans."""
        steps, compiled = 0, None
        while compiled != graphs_compiled() or (self.uses_remat and steps < SETTLING_STEPS):
            steps, compiled = steps + 1, graphs_compiled()
            self.time_step()

    def figures(self) -> Row:
        """Measure the peak and the FLOPs of a step, whose random numbers are the same in every trial."""
        self.workload.model.zero_grad()
        torch.manual_seed(SEED)
        compiled, measurement = graphs_compiled(), measure(self._step)
        if graphs_compiled() != compiled:
            raise RuntimeError("the measured step compiled a graph")
        return {"peak_bytes": measurement.peak_bytes, "flops": measurement.flops}

    def time_step(self) -> float:
        self.workload.model.zero_grad()
        start = self._clock()
        self._step()
        return self._clock() - start

    def _step(self) -> None:
        for _ in range(self.micro_batches):
            self.workload.accumulate(self.forward)

    def _clock(self) -> float:
        if self.workload.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def time_in_turn(trials: Sequence[Trial], rounds: int) -> None:
    """Time a step of each trial in every round, back and forth, so that drift in the machine's speed hits all alike."""
    gc.collect()  # Compiling leaves garbage that would be collected inside some unlucky step.
    for index in range(rounds):
        for trial in reversed(trials) if index % 2 else trials:
            trial.step_seconds.append(trial.time_step())


def time_ratio(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Return the median and the range of the ratios of times from the same round."""
    ratios = [first / second for first, second in zip(ours, theirs)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def forget_compiled_code() -> None:
    """Start afresh, so that no shapes, plans or budgets carry over from one set-up to the next."""
    torch.compiler.reset()
    gc.collect()
