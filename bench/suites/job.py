"""The peak of a whole fine-tune, with its parameters and optimizer, in three training loops.

The job's peak is the parameters, the optimizer's state, and the peak of one optimizer step. Only the loss is returned.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.utils.hooks import RemovableHandle

from bench.harness.lineups import FLOPS_REFERENCE, PEERS_PEAK, Contender, add_contenders_argument, job_lineup, select
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS, Workload
from remat.adapter.profiling import graphs_compiled

# A step that compiles nothing may still ask for a new plan, until the optimizer's state and the gradients are known.
STEPS_THAT_MAY_COMPILE = 3


@dataclass(frozen=True)
class Loop:
    micro_batches: int = 1
    in_hooks: bool = False  # an optimizer for each parameter, stepped as soon as its gradient is whole


LOOPS = {"one-batch": Loop(), "two-micro-batches": Loop(micro_batches=2), "optimizer-in-hooks": Loop(in_hooks=True)}


@dataclass
class Job(Trial):
    """A trial whose step includes the optimizer's, and leaves the gradients unset."""

    optimizers: list[Optimizer] = field(default_factory=list)
    hooks: list[RemovableHandle] = field(default_factory=list)

    @contextmanager
    def training_in(self, loop: Loop) -> Iterator[None]:
        self.micro_batches = loop.micro_batches
        trained = [parameter for parameter in self.workload.model.parameters() if parameter.requires_grad]
        groups = [[parameter] for parameter in trained] if loop.in_hooks else [trained]
        self.optimizers = [AdamW(group, fused=True) for group in groups]
        if loop.in_hooks:
            pairs = zip(trained, self.optimizers)
            self.hooks = [weight.register_post_accumulate_grad_hook(partial(_update, own)) for weight, own in pairs]
        try:
            yield
        finally:
            while self.hooks:  # each refers to its own parameter, which would outlive the trial
                self.hooks.pop().remove()

    def warm_up(self) -> float:
        seconds = [self.time_step() for _ in range(STEPS_THAT_MAY_COMPILE)]
        super().warm_up()
        return seconds[0]

    def figures(self, reference_flops: int | None = None) -> Row:
        compiled = graphs_compiled()
        figures = super().figures(reference_flops)
        if graphs_compiled() != compiled:
            raise RuntimeError("the measured step compiled a graph")
        return figures | {"peak_bytes": self.resident_bytes() + figures["peak_bytes"]}

    def resident_bytes(self) -> int:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        tensors = [*self.workload.model.parameters(), *(tensor for state in states for tensor in state.values())]
        return sum(tensor.nbytes for tensor in tensors)

    def _step(self) -> None:
        super()._step()
        if not self.hooks:
            _update(*self.optimizers)


def _update(optimizer: Optimizer, _: Tensor | None = None) -> None:
    optimizer.step()
    optimizer.zero_grad()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor", help="remat's")
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    add_contenders_argument(parser)


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    everyone = job_lineup(args.compiler)
    contenders = select(everyone, args.contenders, references=[FLOPS_REFERENCE])
    if not contenders:
        raise SystemExit(f"No contender matches. They are: {' '.join(contender.name for contender in everyone)}")
    build = partial(WORKLOADS["tune"], args.small, args.device)
    for name in args.loops:
        yield f"job-{name}-{args.compiler}", compare_jobs(build, LOOPS[name], contenders)


def compare_jobs(build: Callable[[], Workload], loop: Loop, contenders: Sequence[Contender]) -> list[Row]:
    """Each gets a model of its own, once the last is freed: a total budget counts every tensor of the process."""
    rows: list[Row] = []
    for contender in contenders:
        with recording(contender.name, rows) as row:
            forget_compiled_code()
            _enter(build(), loop, contender, row, rows)
    return rows


def _enter(workload: Workload, loop: Loop, contender: Contender, row: Row, rows: Sequence[Row]) -> None:
    measured = {other["name"]: other for other in rows if "peak_bytes" in other}
    options = dict(contender.options)
    if options.get("budget") == PEERS_PEAK:
        row["budget_bytes"] = min(measured[name]["peak_bytes"] for name in contender.peers)
        options["budget"] = f"{row['budget_bytes']}B total"
    job, compiled = Job(workload, contender.method(workload, **options)), graphs_compiled()
    with job.training_in(loop):
        job.warm_up()
        row.update(job.figures(measured.get(FLOPS_REFERENCE, {}).get("flops")))
    row["compilations"] = graphs_compiled() - compiled
