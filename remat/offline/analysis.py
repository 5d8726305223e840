"""`remat.analyze`: the backend's plan for a model, with none of its tensors allocated."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat.errors import OptionError, RematError
from remat.hardware import with_torchs_settings
from remat.offline.compare import Comparison
from remat.offline.device import Occupancy, device_named, peak_of
from remat.offline.loop import Loop, Optimizer, loop_asked_for, optimizer_named
from remat.offline.tracing import FakeStep, failure
from remat.options import Options, parse_options
from remat.plan.devices import Device
from remat.plan.graph import Graph, Plan
from remat.plan.memory import replanned_for
from remat.plan.select import Choice
from remat.reporting.messages import refusal
from remat.reporting.report import Report
from remat.reporting.summary import within_budget
from remat.step import policy
from remat.step.observe import ObservedStep

DTYPES = {
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16", "half"),
    torch.float32: ("fp32", "float32", "float"),
}
GPU_NOTE = (
    "Traced without a GPU, with CUDA's autocast rules and fused attention. The workspaces of cuDNN, cuBLAS and "
    "attention are approximate, and times come from nominal rates. For exact sizes, capture a step on the GPU."
)


def analyze(
    model: Callable[..., Any],
    inputs: Any,
    *,
    device: str | None = None,
    autocast: torch.dtype | str | None = None,
    optimizer: str | None = "adamw",
    accumulate: bool = False,
    optimizer_in_backward: bool = False,
    **options: Any,
) -> Report:
    """Plans a step of `model(*inputs)`, or of `model(**inputs)` for a dict, on fake copies of both.

    `device` names a profile, such as "h100", and the last three keywords describe the training loop. The options are
    the backend's, and a budget that no plan fits raises `BudgetError`, as it does there.
    """
    request = Request(
        parse_options(options),
        device_named("cpu" if device is None else device),
        autocast_dtype(autocast),
        optimizer_named(optimizer),
        loop_asked_for(accumulate, optimizer_in_backward) or Loop.PLAIN,
    )
    report = request.trace(model, inputs).report
    if report.budget_bytes is not None and not within_budget(report):
        live = sum((graph.live_at_peak() for graph in report.graphs), Counter[str]())
        sizes = (report.budget_bytes, report.peak_bytes, report.baseline_peak_bytes)
        budget, lowest, baseline = (max(size - report.accumulated_bytes, 0) for size in sizes)
        raise refusal(budget, lowest, baseline, live, advice=[line for graph in report.graphs for line in graph.advice])
    return report


def dtype_named(name: object) -> torch.dtype | None:
    text = str(name).strip().lower().removeprefix("torch.")
    return next((dtype for dtype, names in DTYPES.items() if text in names), None)


def autocast_dtype(given: object) -> torch.dtype | None:
    if str(given).strip().lower() in ("none", "false", "off", "no"):
        return None
    if (dtype := dtype_named(given)) in (None, torch.float32):
        raise OptionError(f"autocast cannot be {given!r}. It takes bf16, fp16 or off.")
    return dtype


@dataclass(frozen=True)
class Traced:
    report: Report
    step: ObservedStep
    occupancy: Occupancy

    def spare_bytes(self) -> int:
        """Of the budget or of the device, whichever has less, with the lowest plans that the budget may lead to."""
        report, record, occupancy = self.report, self.step.record(), self.occupancy
        if occupancy.budget.kind == "share":  # it does not bend to the limit, as the other budgets do
            choices = dict(enumerate(graph.choice for graph in record.graphs))
        elif len(record.calls) > 1:
            choices = policy.candidates_of(record).lowest().choices
        else:
            choices = {0: record.graphs[0].range.candidates.lowest()}
        spare = []
        if report.budget_bytes is not None and not occupancy.budget.is_relative:
            peak = peak_of(record.stages, {number: choice.plan for number, choice in choices.items()})
            spare.append(report.budget_bytes - report.accumulated_bytes - peak)
        if capacity := occupancy.capacity_for(report):
            memory = occupancy.memory(*_last_micro_batch(self.step, choices), capacity)
            spare.append(capacity.total - memory.total_bytes)
        return min(spare)


def _last_micro_batch(step: ObservedStep, choices: Mapping[int, Choice]) -> tuple[int, list[tuple[Graph, Plan]]]:
    """Its peak and its calls. It frees the gradients that it adds, even if its plans are made to keep them."""
    gradients, graphs = copy.copy(step.gradients), {}
    gradients.for_the_job = True
    for number, (variant, plan) in choices.items():
        compiled = step.graphs[number]
        released = compiled.positions(gradients.released_in(compiled.frame.key))
        graph = compiled.program.lowered[variant.number].at(compiled.sizes, released, plan).graph
        graphs[number] = graph, replanned_for(graph, plan)
    stages = replace(step, gradients=gradients).record().stages
    calls = [graphs[stage.graph] for stage in stages if stage.graph is not None]
    return peak_of(stages, {number: plan for number, (_, plan) in graphs.items()}), calls


@dataclass(frozen=True)
class Request:
    options: Options
    device: Device
    autocast: torch.dtype | None
    optimizer: Optimizer
    loop: Loop

    def trace(self, model: Callable[..., Any], inputs: Any, name: str = "", compare: bool = False) -> Traced:
        """Where no plan fits, the report has the lowest."""
        fake = _fake_step(model, inputs)
        device = with_torchs_settings(self.device)
        occupancy = Occupancy(device, self.options.budget, self.optimizer, self.loop, fake.resident_bytes, fake.trained)
        options = self.options.model_copy(update={"budget": occupancy.step_budget()})
        comparison = Comparison() if compare else None
        report, step = fake.plan(options, occupancy, self.autocast, comparison.partition if comparison else None)
        notes = [f"{line} reads a tensor's value, which was taken to be zero." for line in dict.fromkeys(fake.reads)]
        report = replace(report, notes=(*report.notes, *notes, *[GPU_NOTE] * (self.device.type == "cuda")))
        if comparison:
            report = replace(report, analysis=replace(report.analysis, pytorch=comparison.results(report, step)))
        precision = f", {DTYPES[self.autocast][0]} autocast" if self.autocast else ""
        subject = f"{name or report.graphs[0].name} on {self.device.name}{precision}"
        peak, _ = _last_micro_batch(step, dict(enumerate(graph.choice for graph in step.graphs)))
        return Traced(occupancy.added_to(report, subject, peak), step, occupancy)


def _fake_step(model: Callable[..., Any], inputs: Any) -> FakeStep:
    if not callable(model):
        raise RematError(f"the model must be a module or a function, and it is a {type(model).__name__}.")
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(inputs, tuple | list | Mapping):
        raise RematError(f"the inputs must be a tuple or a dict of arguments, and they are a {type(inputs).__name__}.")
    try:
        return FakeStep(model, inputs)
    except Exception as error:
        raise RematError(failure("copying the model and its inputs", error)) from error
