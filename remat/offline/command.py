"""What `remat analyze` does with its flags."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remat.errors import OptionError, RematError
from remat.files import path_of
from remat.offline.device import device_named
from remat.offline.loop import Loop, loop_asked_for, optimizer_named
from remat.offline.max_batch import largest_batch
from remat.offline.outputs import check_outputs
from remat.options import Options, parse_options
from remat.reporting.report import Report
from remat.reporting.summary import explanations

if TYPE_CHECKING:
    from remat.offline.analysis import Request
    from remat.offline.targets import Target

Progress = Callable[[str], None]
OPTION_FLAGS = ("budget", "compiler", "keep", "recompute", "pure", "offload", "capture")
TRACING_FLAGS = (
    *OPTION_FLAGS[1:],
    "no_tile",
    "lazy_outputs",
    "autocast",
    "batch",
    "seq",
    "dtype",
    "max_batch",
    "compare",
)
TARGETS = "file.py:function, package.module:function, hf:name, a graph file or a folder of them"


def run(args: Namespace, progress: Progress) -> Report:
    given = {name: getattr(args, name) for name in OPTION_FLAGS if getattr(args, name) is not None}
    options = parse_options(given | {"tile": not args.no_tile, "lazy_outputs": args.lazy_outputs})
    if not (target := args.target.strip()):
        raise RematError(f"the target is empty. A target is {TARGETS}.")
    path = path_of(target)
    check_outputs(target, None if args.html is None else path_of(args.html), options.capture)
    if path.suffix == ".py" and not target.lower().startswith("hf:"):
        raise RematError(f"name the function that returns the model and its inputs, as in {target}:make.")
    if os.path.exists(path):
        report = _from_files(args, path, options, progress)
    elif ":" in target:
        report = _from_code(args, target, options, progress)
    else:
        raise RematError(f"there is no file or folder {target!r}. A target is {TARGETS}.")
    report = _with(report, explain=args.explain)
    if args.explain is not None and not explanations(report):
        raise OptionError(f"--explain {args.explain!r} matches no module, op, value or source line of the forward.")
    return report


def _with(report: Report, **findings: Any) -> Report:
    return replace(report, analysis=replace(report.analysis, **findings))


def _refuse(args: Namespace, flags: tuple[str, ...], why: str) -> None:
    for flag in flags:
        if getattr(args, flag) not in (None, False):
            raise OptionError(f"--{flag.replace('_', '-')} {why}.")


def _loop(args: Namespace) -> Loop | None:
    return loop_asked_for(args.accumulate, args.optimizer_in_backward)


def _from_files(args: Namespace, path: Path, options: Options, progress: Progress) -> Report:
    from remat.offline.replay import analyze_files

    _refuse(args, TRACING_FLAGS, "needs a model to trace: a graph file's ops and sizes were fixed when it was captured")
    progress(f"Planning {path}")
    device = None if args.device is None else device_named(args.device)
    budget, loop = None if args.budget is None else options.budget, _loop(args)
    return analyze_files(path, budget, device, optimizer_named(args.optimizer), loop)


def _from_code(args: Namespace, name: str, options: Options, progress: Progress) -> Report:
    device = device_named("cpu" if args.device is None else args.device)
    if args.max_batch and not device.memory_bytes and options.budget.kind not in ("bytes", "total"):
        raise OptionError("--max-batch needs a size to fit: a --device, or a --budget such as 20GiB.")
    optimizer, loop = optimizer_named(args.optimizer), _loop(args) or Loop.PLAIN
    progress(f"Building {name}")
    from remat.offline.analysis import Request, autocast_dtype

    request = Request(options, device, autocast_dtype(args.autocast), optimizer, loop)
    target = _load(args, name)
    if args.max_batch:
        return _at_largest_batch(request, target, args.compare, progress)
    progress("Tracing and planning")
    label = f"{target.name} at batch {target.batch}" if args.batch or name.lower().startswith("hf:") else target.name
    return request.trace(target.model, target.inputs, label, args.compare).report


def _load(args: Namespace, name: str) -> "Target":
    from remat.offline.analysis import dtype_named
    from remat.offline.hf import load_hf
    from remat.offline.targets import load_function

    if name.lower().startswith("hf:"):
        if args.dtype is not None and not dtype_named(args.dtype):
            raise OptionError(f"--dtype cannot be {args.dtype!r}. It takes bf16, fp16 or fp32.")
        return load_hf(name[3:].strip(), args.batch or 1, args.seq, dtype_named(args.dtype))
    _refuse(args, ("seq", "dtype"), "is for hf: targets; a function makes its own model and inputs")
    target = load_function(name)
    return target.with_batch(args.batch) if args.batch else target


def _at_largest_batch(request: "Request", target: "Target", compare: bool, progress: Progress) -> Report:
    best: dict[int, Report] = {}

    def spare_bytes(batch: int) -> int:
        progress(f"Trying a batch of {batch}")
        traced = request.trace(target.model, target.with_batch(batch).inputs, f"{target.name} at batch {batch}")
        if (spare := traced.spare_bytes()) >= 0 or batch == 1:
            best.clear()
            best[batch] = traced.report
        return spare

    largest = largest_batch(spare_bytes, target.batch)
    ((batch, report),) = best.items()
    if compare or request.options.capture:
        progress(f"Tracing a batch of {batch} again")
        report = request.trace(
            target.model, target.with_batch(batch).inputs, f"{target.name} at batch {batch}", compare
        ).report
    return _with(report, max_batch=largest)
