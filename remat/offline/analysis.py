"""`remat.analyze`: the backend's plan for a model, with none of its tensors allocated."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat.errors import OptionError, RematError
from remat.hardware import with_torchs_settings
from remat.offline.compare import Comparison
from remat.offline.device import Occupancy, device_named
from remat.offline.tracing import FakeStep, failure
from remat.options import Options, parse_options
from remat.plan.devices import Device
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
    **options: Any,
) -> Report:
    """Plans a step of `model(*inputs)`, or of `model(**inputs)` for a dict, on fake copies of both.

    `device` names a profile, such as "h100". The options are the backend's, and a budget that no plan fits raises
    `BudgetError`, as it does there.
    """
    request = Request(
        parse_options(options), device_named("cpu" if device is None else device), autocast_dtype(autocast)
    )
    report = request.trace(model, inputs).report
    if report.budget_bytes is not None and not within_budget(report):
        live = sum((graph.live_at_peak() for graph in report.graphs), Counter[str]())
        raise refusal(report.budget_bytes, report.peak_bytes, report.baseline_peak_bytes, live)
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

    def lowest_peak(self) -> int:
        if len(self.step.calls) > 1:
            return policy.candidates_of(self.step.record()).lowest().peak
        (graph,) = self.step.calls
        return graph.record.range.candidates.lowest().plan.peak_bytes


@dataclass(frozen=True)
class Request:
    options: Options
    device: Device
    autocast: torch.dtype | None

    def trace(self, model: Callable[..., Any], inputs: Any, name: str = "", compare: bool = False) -> Traced:
        """Where no plan fits, the report has the lowest."""
        copy = _fake_step(model, inputs)
        device = with_torchs_settings(self.device)
        occupancy = Occupancy(device, self.options.budget, copy.resident_bytes, copy.trained_bytes)
        options = self.options.model_copy(update={"budget": occupancy.step_budget()})
        comparison = Comparison() if compare else None
        report, step = copy.plan(
            options, occupancy.planned_capacity, device, self.autocast, comparison.partition if comparison else None
        )
        notes = [f"{line} reads a tensor's value, which was taken to be zero." for line in dict.fromkeys(copy.reads)]
        report = replace(report, notes=(*report.notes, *notes, *[GPU_NOTE] * (self.device.type == "cuda")))
        if comparison:
            report = replace(report, analysis=replace(report.analysis, pytorch=comparison.results(report, step)))
        precision = f", {DTYPES[self.autocast][0]} autocast" if self.autocast else ""
        subject = f"{name or report.graphs[0].name} on {self.device.name}{precision}"
        return Traced(occupancy.added_to(report, subject), step, occupancy)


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
