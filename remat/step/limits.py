"""Works out the bytes that a live step may take, from the budget, the device and the steps that have run."""

from collections.abc import Sequence
from dataclasses import replace

from remat.plan.budget import Limit, limit_of
from remat.plan.step import StepModel, StepPlan, plan_step
from remat.step.history import History, KnownStep, size_of
from remat.step.job import Job
from remat.step.models import AnyCall, Guess, model_of, size_of_parts
from remat.step.observe.frame import Scope
from remat.step.prediction import Predictor
from remat.step.running import Step

WORTH_NEW_SLACK = 1.25  # The allocator's slack is found again for a step that has grown by this factor.


class Limits:
    """Turns the budget into a limit in bytes for each live step."""

    def __init__(self, job: Job, history: History, predictor: Predictor) -> None:
        self.job, self.history, self.predictor = job, history, predictor

    def of(
        self, model: StepModel, calls: Sequence[AnyCall], basis: KnownStep | Guess, step: Step | None
    ) -> tuple[Limit, bool]:
        """Return the limit, and whether a step that is over it has missed the budget."""
        budget, graph = self.job.budget, calls[0].graph
        if budget.is_of_a_device and step:  # The device has the step's own values on it by now.
            return step.forecast.limit, True
        capacity = self.job.capacity(graph, basis.parameters if isinstance(basis, KnownStep) else None)
        limit = limit_of(budget, model.baseline_peak, capacity)
        if not budget.is_relative:
            return limit, True
        if not graph.has_backward:  # A graph with no backward gets the limit that the training step had.
            return self._at_largest(self.history.latest) if self.history.latest else limit, budget.kind == "share"
        if isinstance(basis, Guess):  # A budget that is a share refers to the whole step, which a guess may not cover.
            return limit, budget.kind == "share" and len(calls) == 1 and graph.frame.scope is not Scope.PART
        size = size_of_parts(model.calls.values())
        return self._at_largest(basis) if size < size_of(basis.largest) else limit, budget.kind == "share"

    def is_ample_for(self, known: KnownStep) -> bool:
        """Return whether the calls of a step at its largest would fit with nothing recomputed, even all at once."""
        peak = sum(call.baseline_peak for call in known.largest)
        limit = limit_of(self.job.budget, peak, self.job.capacity(known.largest[0].graph, known.parameters))
        return limit.bytes is not None and peak <= limit.bytes

    def _at_largest(self, known: KnownStep) -> Limit:
        if known.limit_at_largest is None:
            model, _ = model_of(self.predictor.as_in(known, known.largest), known.events, 0, known, self.job.gradients)
            limit = limit_of(self.job.budget, model.baseline_peak, None)
            known.limit_at_largest = limit if limit.bytes is not None else Limit(plan_step(model, limit).peak_bytes)
        return known.limit_at_largest


def plan_with_slack(model: StepModel, limit: Limit, basis: KnownStep | Guess, finds_slack: bool) -> StepPlan:
    """Plan a step with the allocator's slack from a similar or a larger size, or with a new one if nothing fits."""
    capacity = limit.capacity
    if not (finds_slack and capacity and capacity.allocator and isinstance(basis, KnownStep)):
        return plan_step(model, limit, finds_slack)
    size = size_of_parts(model.calls.values())
    earlier, its_size = basis.slack or (capacity, 0)
    is_smaller = size * WORTH_NEW_SLACK < its_size
    if is_smaller or (basis.slack_is_current and size <= its_size * WORTH_NEW_SLACK):
        slack = round(earlier.gpu_slack * max(size / its_size, 1))
        kept = Limit(capacity=replace(capacity.with_slack_of(earlier), gpu_slack=slack))
        if (found := plan_step(model, kept, finds_slack=False)).fits:
            return found
    found = plan_step(model, limit)
    if not is_smaller and found.limit.capacity:
        basis.slack, basis.slack_is_current = (found.limit.capacity, max(int(size), 1)), True
    return found


def with_less_slack(lowest: StepPlan) -> StepPlan | None:
    """Return the lowest plans with the slack cut to what they leave, if they fit the card at all.

    The slack is a worst case, so a job that is under way goes on without all of it.
    """
    capacity = lowest.limit.capacity
    if not (capacity and capacity.allocator and capacity.has_run):
        return None
    slack = capacity.total - sum(capacity.reserves.values()) + capacity.gpu_slack - lowest.peak_bytes
    return lowest._replace(limit=Limit(capacity=replace(capacity, gpu_slack=slack))) if slack >= 0 else None


def lowered(limit: Limit, size: int) -> Limit:
    """Return the limit after other processes have taken `size` more bytes of the device."""
    return Limit(capacity=replace(limit.capacity, in_use=limit.capacity.in_use + size)) if limit.capacity else limit
