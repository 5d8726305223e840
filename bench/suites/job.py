"""This suite measures the peak of a whole fine-tune, with its parameters and optimizer, in three training loops.

The job's peak is the parameters, the optimizer's state, and the peak of one optimizer step. Only the loss is returned.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.utils.hooks import RemovableHandle

from bench.harness import methods, tables
from bench.harness.lineups import CHUNKED, UNCOMPILED, Contender, remat_contenders
from bench.harness.results import Row, Settings, Suite, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS, Workload

PEERS = (Contender(UNCOMPILED.name, methods.eager_loss), CHUNKED)


@dataclass(frozen=True)
class JobLoop:
    micro_batches: int = 1
    in_hooks: bool = False  # Each parameter has an optimizer, which steps as soon as its gradient is whole.


LOOPS = {
    "one batch": JobLoop(),
    "two micro-batches": JobLoop(micro_batches=2),
    "optimizer in hooks": JobLoop(in_hooks=True),
}


@dataclass
class Job(Trial):
    """A job's step includes the optimizer's, and leaves the gradients unset."""

    optimizers: list[Optimizer] = field(default_factory=list)
    hooks: list[RemovableHandle] = field(default_factory=list)

    @contextmanager
    def training_in(self, loop: JobLoop) -> Iterator[None]:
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
            while self.hooks:  # Each hook refers to its own parameter, which would outlive the trial.
                self.hooks.pop().remove()

    def figures(self) -> Row:
        figures = super().figures()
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


def compare_jobs(build: Callable[[], Workload], loop: JobLoop, contenders: Sequence[Contender]) -> list[Row]:
    """Each contender gets a new model once the last is freed, since a total counts every tensor of the process."""
    rows: list[Row] = []
    for contender in contenders:
        with recording(contender.name, rows) as row:
            forget_compiled_code()
            options = dict(contender.options)
            if contender.at_lowest_peak:
                row["budget_bytes"] = min(other["peak_bytes"] for other in rows if "peak_bytes" in other)
                options["budget"] = f"{row['budget_bytes']}B total"
            row.update(_train(build(), loop, contender.method, options))
            row["extra_flops"] = row["flops"] / rows[0]["flops"] - 1
    return rows


def _train(workload: Workload, loop: JobLoop, method: Callable[..., methods.Forward], options: Row) -> Row:
    job = Job(workload, method(workload, **options), uses_remat=method in methods.REMAT_METHODS)
    with job.training_in(loop):
        job.warm_up()
        return job.figures()


def measure(settings: Settings) -> list[Row]:
    build = partial(WORKLOADS["tune"], settings.small, settings.device)
    contenders = [*PEERS, *remat_contenders(methods.remat_loss, compiler=settings.compiler)]
    return [row | {"loop": name} for name, loop in LOOPS.items() for row in compare_jobs(build, loop, contenders)]


def table(rows: Sequence[Row]) -> str:
    lines = {row["name"]: [row["name"]] for row in rows}
    for row in rows:
        figures = [tables.mebibytes(row["peak_bytes"])] if "peak_bytes" in row else []
        lines[row["name"]].append(", ".join([*figures, row.get("error") or tables.percent(row["extra_flops"])]))
    return tables.markdown(["peak in MiB, extra FLOPs", *LOOPS], lines.values())


SUITE = Suite("a whole fine-tune, with its parameters and optimizer", measure, table)
