"""Turns the flags of `remat analyze` into a report."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remat.errors import OptionError, RematError
from remat.offline.configs import is_config
from remat.offline.device import device_named
from remat.offline.largest import LARGEST, largest
from remat.offline.loop import TrainingLoop, loop_asked_for, optimizer_named
from remat.offline.outputs import check_outputs
from remat.offline.request import Request, asks_for_nf4, autocast_dtype, count_given, dtype_named
from remat.options import Options, parse_options
from remat.reporting.model import FastestBatch
from remat.reporting.report import Report
from remat.reporting.summary import explanations, extra_time, fits
from remat.util.files import path_of

if TYPE_CHECKING:
    from remat.offline.analysis import Analyzer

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
    "lora",
    "quantize",
    "gpus",
    "max_batch",
    "max_seq",
    "compare",
)
FIRST_SEQ = 1024  # `--max-seq` tries a row of this many tokens first, unless `--seq` is given.
SEQ_TOLERANCE = 0.01  # `--max-seq` may stop this near the longest row, since a prediction errs by more.
TARGETS = "file.py:function, package.module:function, hf:name, a model's config, a graph file or a folder of them"


def run(args: Namespace, progress: Progress) -> Report:
    given = {name: getattr(args, name) for name in OPTION_FLAGS if getattr(args, name) is not None}
    options = parse_options(given | {"tile": not args.no_tile, "lazy_outputs": args.lazy_outputs})
    if not (target := args.target.strip()):
        raise RematError(f"the target is empty. A target is {TARGETS}.")
    path = path_of(target)
    check_outputs(target, None if args.html is None else path_of(args.html), options.capture)
    if path.suffix == ".py" and not target.lower().startswith("hf:"):
        raise RematError(f"name the function that returns the model and its inputs, as in {target}:make.")
    if os.path.exists(path) and is_config(path):
        report = _from_code(args, f"hf:{target}", options, progress)
    elif os.path.exists(path):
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


def _loop(args: Namespace) -> TrainingLoop | None:
    return loop_asked_for(args.accumulate, args.optimizer_in_backward)


def _from_files(args: Namespace, path: Path, options: Options, progress: Progress) -> Report:
    from remat.offline.replay import analyze_files

    _refuse(args, TRACING_FLAGS, "needs a model to trace: a graph file's ops and sizes were fixed when it was captured")
    progress(f"Planning {path}")
    device = None if args.device is None else device_named(args.device)
    budget, loop = None if args.budget is None else options.budget, _loop(args)
    return analyze_files(path, budget, device, optimizer_named(args.optimizer), loop)


def _from_code(args: Namespace, name: str, options: Options, progress: Progress) -> Report:
    is_hf = name.lower().startswith("hf:")
    request = _request(args, options, is_hf)
    progress(f"Building {name}")
    from remat.compiler.hardware import with_torchs_settings
    from remat.offline.analysis import Analyzer
    from remat.offline.hf import load_hf
    from remat.offline.targets import load_function

    request = replace(request, device=with_torchs_settings(request.device))
    hf = load_hf(name[3:].strip(), dtype_named(args.dtype)) if is_hf else None
    request = replace(request, by_blocks=hf is not None and hf.has_blocks)
    analyzer, found, notes = Analyzer(hf or load_function(name), progress), dict[str, Any](), []
    if args.max_batch:
        start = request.batch or analyzer.target.batch or 1
        found["max_batch"] = batch = _largest(analyzer, lambda batch: replace(request, batch=batch), start, LARGEST, 0)
        found["fastest_batch"] = _fastest_batch(analyzer, request, batch) if batch else None
        request = replace(request, batch=batch or 1)
    elif args.max_seq and hf:
        most = LARGEST if hf.is_rotary else hf.positions or LARGEST
        start = request.seq or FIRST_SEQ
        found["max_seq"] = seq = _largest(analyzer, lambda seq: replace(request, seq=seq), start, most, SEQ_TOLERANCE)
        request = replace(request, seq=seq or 1)
        if hf.positions and seq >= hf.positions:
            notes.append(f"The model's config has {hf.positions:,} positions.")
    if args.compare:
        report = analyzer.answer_beside_pytorch(request)
    else:
        planning = analyzer.plan(request)
        progress("Planning")
        report = analyzer.answer(request, planning)
    return _with(replace(report, notes=(*report.notes, *notes)), **found)


def _request(args: Namespace, options: Options, is_hf: bool) -> Request:
    """Return the request that the flags make, having checked all that can be checked before torch is imported."""
    device = device_named("cpu" if args.device is None else args.device)
    if not is_hf:
        _refuse(args, ("seq", "max_seq", "dtype"), "is for hf: targets; a function makes its own model and inputs")
    if args.max_batch:
        _refuse(args, ("max_seq",), "needs a fixed batch, so it cannot go with --max-batch")
    if not device.memory_bytes and options.budget.kind not in ("bytes", "total"):
        _refuse(args, ("max_batch", "max_seq"), "needs a size to fit: a --device, or a --budget such as 20GiB")
    if args.dtype is not None and not dtype_named(args.dtype):
        raise OptionError(f"--dtype cannot be {args.dtype!r}. It takes bf16, fp16 or fp32.")
    return Request(
        options,
        device,
        optimizer_named(args.optimizer),
        _loop(args) or TrainingLoop.PLAIN,
        autocast_dtype(args.autocast),
        count_given("--lora", args.lora),
        asks_for_nf4(args.quantize),
        count_given("--gpus", args.gpus),
        args.batch or (1 if is_hf else None),
        args.seq,
    )


def _largest(analyzer: "Analyzer", at: Callable[[int], Request], start: int, most: int, tolerance: float) -> int:
    def spare_bytes(size: int) -> int:
        if (spare := analyzer.plan(at(size)).spare_bytes()) >= 0:
            analyzer.pin(at(size))  # Each size that fits is larger than the last, so this one may be the answer.
        return spare

    return largest(spare_bytes, start, most, tolerance)


def _fastest_batch(analyzer: "Analyzer", request: Request, most: int) -> FastestBatch:
    """Return the fastest batch, going down through the powers of two for as long as each row gets faster."""
    report = analyzer.plan(replace(request, batch=most)).report
    best = FastestBatch(most, report.step_seconds)
    while best.batch > 1 and extra_time(report):
        batch = 2 ** ((best.batch - 1).bit_length() - 1)
        report = analyzer.plan(replace(request, batch=batch)).report
        if not fits(report) or report.step_seconds / batch >= best.step_seconds / best.batch:
            break
        best = FastestBatch(batch, report.step_seconds)
    return best
