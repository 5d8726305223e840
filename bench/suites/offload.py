"""llama with and without offload to a directory: peak, extra FLOPs, and the growth of resident memory. Linux only."""

import argparse
import ctypes
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import methods
from bench.harness.results import Row, recording
from bench.harness.trial import Trial, forget_compiled_code
from bench.workloads.models import WORKLOADS

PROCESS = Path("/proc/self")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")


def run(args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    workload = WORKLOADS["llama"](args.small, args.device)
    eager_flops = Trial(workload, workload.model).figures()["flops"]
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as directory:
        for budget in ("50%" if args.small else "140MiB", "min"):
            for name, offload in (("remat", None), ("remat-offload", directory)):
                with recording(f"{name}@{budget}", rows) as row:
                    forget_compiled_code()
                    options = {"budget": budget, "offload": offload, "compiler": args.compiler}
                    trial = Trial.of(workload, methods.remat_model, **options)
                    trial.warm_up()
                    row.update(trial.figures(eager_flops), resident_bytes=_resident_growth(trial))
    yield f"offload-{args.compiler}", rows


def _resident_growth(trial: Trial) -> int:
    trial.workload.model.zero_grad()
    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse pages that earlier ones left resident
    (PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    trial.time_step()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (PROCESS / "status").read_text())[1])
