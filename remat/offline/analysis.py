"""`remat.analyze`, which finds the backend's plan for a model without allocating any of its tensors."""

import gc
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from remat.compiler.hardware import with_torchs_settings
from remat.errors import RematError
from remat.offline.cache import cached
from remat.offline.changes import Retraceable, with_changes
from remat.offline.compare import Comparison, compared
from remat.offline.device import device_named
from remat.offline.fake_step import OnJoint
from remat.offline.loop import TrainingLoop, loop_asked_for, optimizer_named
from remat.offline.planning import Planning
from remat.offline.request import DTYPES, Request, asks_for_nf4, autocast_dtype, count_given
from remat.offline.saving import save
from remat.offline.step import GradientPolicy
from remat.offline.targets import Target
from remat.offline.trace import Trace
from remat.offline.tracing import FreshTrace, traced
from remat.options import parse_options
from remat.reporting.messages import refusal
from remat.reporting.model import TEXT_ALONE
from remat.reporting.report import Report
from remat.reporting.summary import within_budget

MOST_TRACES = 2  # Only this many traces are kept beside the answer's own, since a large model's takes hundreds of MiB.
# Garbage is collected each time that this many nodes have been traced. torch's graphs are cyclic, so only a full
# collection frees a trace that was dropped.
NODES_PER_COLLECTION = 5000
ONE_IMAGE = "Each row has one image of the config's size, whose tokens are among those of --seq."
WHOLE = "Its blocks cannot meet the budget one by one, so the model is compiled whole."


def analyze(
    model: Callable[..., Any],
    inputs: Any,
    *,
    device: str | None = None,
    autocast: torch.dtype | str | None = None,
    optimizer: str | None = "adamw",
    accumulate: bool = False,
    optimizer_in_backward: bool = False,
    lora: int | None = None,
    quantize: str | None = None,
    gpus: int | None = None,
    **options: Any,
) -> Report:
    """Plan a step of `model(*inputs)`, or of `model(**inputs)` for a dict, on fake copies of both.

    `device` names a profile, such as "h100", and the other keywords describe the job as the command's flags do. The
    options are the backend's, and a budget that no plan fits raises `BudgetError`, as it does there.
    """
    request = Request(
        parse_options(options),
        with_torchs_settings(device_named("cpu" if device is None else device)),
        optimizer_named(optimizer),
        loop_asked_for(accumulate, optimizer_in_backward) or TrainingLoop.PLAIN,
        autocast_dtype(autocast),
        count_given("lora", lora),
        asks_for_nf4(quantize),
        count_given("gpus", gpus),
    )
    analyzer = Analyzer(Target("", model, dict(inputs) if isinstance(inputs, Mapping) else inputs))
    planning = analyzer.plan(request)
    trace, report = analyzer.trace(request), planning.report
    assert isinstance(trace, FreshTrace)
    trace.link(planning.selected.choices)
    if report.budget_bytes is not None and not within_budget(report):
        analyzer.capture(request, planning)
        live = sum((graph.live_at_peak() for graph in report.graphs), Counter[str]())
        sizes = (report.budget_bytes, report.peak_bytes, report.baseline_peak_bytes)
        budget, lowest, baseline = (max(size - report.accumulated_bytes, 0) for size in sizes)
        raise refusal(budget, lowest, baseline, live, advice=[line for graph in report.graphs for line in graph.advice])
    return analyzer.answer(request, planning)


class Analyzer:
    """Answers questions about one target, and traces it only for those that change its graphs."""

    def __init__(self, target: Target, progress: Callable[[str], None] = lambda stage: None) -> None:
        self.target, self.progress = target, progress
        self.traces: dict[str, Trace] = {}  # The least recently used trace comes first.
        self.pinned: dict[str, Trace] = {}
        # These requests ask for compiling by blocks, but their blocks cannot meet the budget.
        self.need_the_whole: set[str] = set()
        self.nodes_since_collection = 0

    def trace(self, request: Request) -> Trace:
        key = request.graphs_key()
        if key in self.pinned:
            return self.pinned[key]
        make, identity = partial(self._traced, request), self.target.identity
        if not (trace := self.traces.pop(key, None)):
            trace = cached(f"{identity} {key}", request.device, make) if identity else make()
        self.traces = dict([*self.traces.items(), (key, trace)][-MOST_TRACES:])
        return trace

    def pin(self, request: Request) -> Trace:
        """Return a request's trace, and keep it until another is pinned, however many others are made."""
        request = self._as_compiled(request)
        self.pinned = {request.graphs_key(): (trace := self.trace(request))}
        return trace

    def _traced(self, request: Request, comparison: Comparison | None = None) -> FreshTrace:
        ways = {
            "a graph for each kind of block": request.traces_blocks,
            "lazy outputs": request.options.lazy_outputs,
            "offload": request.options.offload,
            "FSDP2": request.shards,
        }
        label = self.target.label(request.batch, request.seq)
        self.progress(", with ".join([f"Tracing {label}", *(way for way, is_on in ways.items() if is_on)]))
        inputs = self.target.inputs_for(request.batch, request.seq)
        if self.nodes_since_collection >= NODES_PER_COLLECTION:
            self.nodes_since_collection = 0
            gc.collect()
        is_in_parts = request.traces_blocks or (request.by_blocks and request.shards)
        with self.target.uncompiled() if is_in_parts else nullcontext([]) as notes:
            trace = self._with_images_if_possible(inputs, request, comparison.partition if comparison else None, notes)
        self.nodes_since_collection += sum(len(call.graph.program.joint.graph.nodes) for call in trace.calls.values())
        return trace

    def _with_images_if_possible(
        self, inputs: Any, request: Request, on_joint: OnJoint | None, notes: list[str]
    ) -> FreshTrace:
        """Trace the model with the made-up images, or with text alone if that fails.

        Some models need more than pixels, such as each image's grid. A note then says that the answer is for text.
        """
        if (text := self.target.without_images(inputs)) is None:
            return traced(self.target.model, inputs, request, on_joint, notes)
        try:
            return traced(self.target.model, inputs, request, on_joint, [*notes, ONE_IMAGE])
        except RematError as error:
            return traced(self.target.model, text, request, on_joint, [*notes, f"{TEXT_ALONE} With an image, {error}"])

    def plan(self, request: Request) -> Planning:
        """Return the planning for a request.

        As in a live run, a model whose blocks cannot meet the budget is compiled whole.
        """
        if repr(request) not in self.need_the_whole:
            planning = self._plan(request, [])
            if not (request.traces_blocks and planning.could_fit() and not planning.selected.fits):
                return planning
            self.need_the_whole.add(repr(request))
        return self._plan(self._as_compiled(request), [WHOLE])

    def _as_compiled(self, request: Request) -> Request:
        """Return the request as `plan` carried it out, which is for the whole model if its blocks missed the budget."""
        return replace(request, by_blocks=False) if repr(request) in self.need_the_whole else request

    def _plan(self, request: Request, notes: list[str]) -> Planning:
        trace = self.trace(request)
        name, cards = trace.outline.graphs[0].name, ""
        if trace.outline.layout:
            name, cards = type(self.target.model).__name__, f"each of {trace.gpus(request.gpus)} x "
        name = self.target.label(request.batch, request.seq) or name
        precision = f", {DTYPES[request.autocast][0]} autocast" if request.autocast else ""
        subject = f"{name} on {cards}{request.device.name}{precision}"
        step = trace.step(request.gpus)
        step = replace(step, notes=(*step.notes, *self.target.notes, *notes))
        return Planning(step, request.options.budget, request.optimizer, request.loop, subject)

    def capture(self, request: Request, planning: Planning) -> None:
        if request.options.capture:
            save(planning, request.options.capture, request.options.offload == "host")

    def answer(self, request: Request, planning: Planning) -> Report:
        """Return the report. If the job does not fit, the report lists the changes that would make it fit."""
        trace = self.pin(request)
        self.capture(request, planning)
        target = Retraceable(request.batch or self.target.batch, trace.outline.lazy_bytes, trace.gpus(request.gpus))
        report = with_changes(planning, request, self.plan, target)
        return replace(report, analysis=replace(report.analysis, batch=target.batch, seq=request.seq))

    def answer_beside_pytorch(self, request: Request) -> Report:
        """Return the report with what PyTorch's own partitioner would reach.

        This always traces, since that partitioner needs torch's own graphs, which the cache does not keep.
        """
        while True:
            trace = self._traced(compiled := self._as_compiled(request), comparison := Comparison())
            self.pinned = {compiled.graphs_key(): trace}
            planning = self.plan(request)
            if compiled == self._as_compiled(request):
                break
        report = self.answer(request, planning)
        plans = comparison.plans(trace.calls).items()
        pytorch = tuple(
            compared(report, planning.step.model(GradientPolicy(TrainingLoop.PLAIN, False)), *entry) for entry in plans
        )
        return replace(report, analysis=replace(report.analysis, pytorch=pytorch))
