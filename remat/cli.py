"""The `remat` command. It imports what it needs only once its flags are parsed, so that `--help` is instant."""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from remat import __version__
from remat.errors import RematError
from remat.util.garbage import collecting_seldom

FITS, DOES_NOT_FIT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
EPILOG = """examples:
  remat analyze train.py:make --budget 20GiB --device h100 --autocast bf16 --html plan.html
  remat analyze hf:openai-community/gpt2 --batch 8 --seq 1024 --budget 4GiB --max-batch
  remat analyze hf:path/to/config.json --device rtx4090 --lora 16 --quantize nf4 --lazy-outputs --max-seq
  remat analyze train.py:make --device a100 --optimizer adamw-fused --accumulate
  remat analyze graphs/graph-0.json --budget 40% --json

The exit status is 0 if the step fits, 1 if it does not, and 2 for bad input."""
RUN_EPILOG = """examples:
  remat run -- trl sft --config job.yaml
  remat run --budget "24GiB total" -- torchrun --nproc-per-node 2 train.py

The exit status is the command's, or 2 for a bad option."""
LAZY_OUTPUTS = "compute a wide output, such as logits, only if it is read"
BUDGETS = "20GiB, 6e9, 40%%, min, auto or '24GiB total'"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "run":
            return _run(args)
        with collecting_seldom():
            return _analyze(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python's own status for a crash is 1, which would read as "does not fit".
        from remat.reporting.text import plain

        if args.traceback:
            traceback.print_exc()
        unexpected = f"{type(error).__name__}: {error}. Run with --traceback to see where."
        print(f"remat: error: {plain(str(error) if isinstance(error, RematError) else unexpected)}", file=sys.stderr)
        return BAD_INPUT


def _run(args: argparse.Namespace) -> int:
    from remat.launch import run
    from remat.options import Options

    if not (command := args.words[args.words[:1] == ["--"] :]):
        raise RematError("there is no command to run. Give one after --, as in: remat run -- python train.py")
    given = {name: value for name, value in vars(args).items() if name in Options.model_fields and value is not None}
    return run(command, given | ({"tile": False} if args.no_tile else {}))


def _analyze(args: argparse.Namespace) -> int:
    from rich.console import Console

    from remat.offline.command import run
    from remat.reporting import summary, text

    console = Console(width=None if sys.stdout.isatty() else text.WIDTH)
    # What the model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), _progress() as progress:
        report = run(args, progress)
        progress("Searching the frontier")
        summary.step_frontier(report)
        if args.html:
            report.to_html(args.html)
    if args.json:
        print(report.to_json())
    else:
        text.show(report, console, with_frontier=True)
    return FITS if summary.fits(report) else DOES_NOT_FIT


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a stage: beside a spinner on a terminal, and as a line of its own in a log."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from remat.reporting.text import plain

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda stage: print(f"{plain(stage)}...", file=sys.stderr)
        return
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as spinner:
        task = spinner.add_task("", total=None)
        yield lambda stage: spinner.update(task, description=str(plain(stage)))


def _count(text: str) -> int:
    """Parse a count such as 1024 or 8k. A k is 1,024, as in the lengths that models are known by."""
    found = re.fullmatch(r"\s*\+?(\d+(?:[,_]\d{3})*)\s*(k?)\s*", text.lower())
    if found and (count := int(found[1].replace(",", "")) * (1024 if found[2] else 1)):
        return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, such as 1024 or 8k")


def _parser() -> argparse.ArgumentParser:
    layout = {"epilog": EPILOG, "formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser("remat", description="Fit a training step into a memory budget.", **layout)  # type: ignore[arg-type]
    parser.add_argument("--version", action="version", version=f"remat {__version__}")
    purpose = "show the plan, the peak and the trade-off, with no GPU"
    commands = parser.add_subparsers(required=True, dest="command")
    analyze = commands.add_parser("analyze", help=purpose, **layout)  # type: ignore[arg-type]
    analyze.add_argument(
        "target", help="file.py:function, package.module:function, hf:name, a config, a graph file or a folder"
    )
    _add_step_flags(analyze.add_argument_group("the step").add_argument)
    _add_loop_flags(analyze.add_argument_group("the training loop").add_argument)
    _add_output_flags(analyze.add_argument_group("the answer").add_argument)
    _add_backend_flags(add := analyze.add_argument_group("the backend's other options").add_argument)
    add("--lazy-outputs", action="store_true", help=LAZY_OUTPUTS)
    purpose = "run a command, with remat added to each Trainer that it makes"
    _add_run_flags(commands.add_parser("run", help=purpose, **layout | {"epilog": RUN_EPILOG}).add_argument)  # type: ignore[arg-type]
    return parser


def _add_run_flags(add: Callable[..., object]) -> None:
    add("--budget", help=f"{BUDGETS} (default: auto)")
    _add_backend_flags(add)
    add("--lazy-outputs", action=argparse.BooleanOptionalAction, help=f"{LAZY_OUTPUTS} (default: on)")
    add("--mode", help="Inductor's mode, such as max-autotune")
    add("--no-progress", dest="progress", action="store_false", default=None, help="show nothing while compiling")
    add("--traceback", action="store_true", help="show the traceback of an error in the options")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _add_step_flags(add: Callable[..., object]) -> None:
    add("--budget", help=f"{BUDGETS} (default: auto, or a graph file's own)")
    add("--device", help="a card, such as h100, 4090 or its name in nvidia-smi; the whole job must fit (default: cpu)")
    add("--autocast", metavar="DTYPE", help="bf16 or fp16")
    add("--batch", type=_count, metavar="N", help="the inputs' first dimension (default: their own, or 1 for hf:)")
    add("--seq", type=_count, metavar="N", help="tokens in a row, such as 8192 or 8k, for hf:")
    add("--dtype", help="of the parameters, for hf: (default: the config's)")
    add("--lora", metavar="RANK", help="train only adapters, on every linear layer but the head")
    add("--quantize", metavar="nf4", help="keep frozen linear layers in 4 bits")
    add("--gpus", metavar="N", help="shard with FSDP2; --batch and all figures are for each card")


def _add_loop_flags(add: Callable[..., object]) -> None:
    optimizers = "adamw (default), adamw-fused, adamw-8bit, sgd (with momentum) or none"
    add("--optimizer", default="adamw", metavar="NAME", help=optimizers)
    add("--accumulate", action="store_true", help="gradients are added up over several micro-batches")
    add("--optimizer-in-backward", action="store_true", help="a hook updates each parameter and frees its gradient")


def _add_output_flags(add: Callable[..., object]) -> None:
    add("--max-batch", action="store_true", help="find the largest batch that fits, and the fastest")
    add("--max-seq", action="store_true", help="find the longest row that fits, for hf:")
    add("--compare", action="store_true", help="add what PyTorch's own partitioner would reach")
    add(
        "--explain", metavar="PATTERN", help="say why the values of a module, op or source line are saved or recomputed"
    )
    add("--html", metavar="FILE", help="also write one self-contained page")
    add("--json", action="store_true", help="print only JSON")
    add("--traceback", action="store_true", help="show the traceback of an error")


def _add_backend_flags(add: Callable[..., object]) -> None:
    add("--compiler", help="inductor (default) or eager")
    add("--keep", action="append", metavar="PATTERN", help="never recompute these modules or ops")
    add("--recompute", action="append", metavar="PATTERN", help="always recompute these, where that is safe")
    add("--pure", action="append", metavar="OP", help="a custom op that is safe to run again")
    add("--no-tile", action="store_true", help="never run a region in tiles")
    add("--offload", metavar="PLACE", help="host (or cpu), or a directory")
    add("--capture", metavar="DIRECTORY", help="write the traced graphs there, to analyse again in seconds")
