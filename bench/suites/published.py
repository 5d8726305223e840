"""This suite predicts training jobs that others have measured on an A100.

Each job is predicted as it ran, with nothing recomputed or with a checkpoint around each block, and not as remat would
run it. The folder of `--measurements` holds these CSV files.

    jobs_torchtune.csv    rung, technique, peak_gib, tokens_per_s
    jobs_fms.csv          model, kernels, peft, rank, gpus, batch, peak_bytes, tokens_per_s
"""

import csv
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from bench.harness import tables
from bench.harness.results import Row, Settings, Suite
from remat.offline.analysis import Analyzer
from remat.offline.checkpointing import checkpointed
from remat.offline.hf import load_hf
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.request import Request
from remat.options import parse_options
from remat.plan.cost.devices import DEVICES, GIB

TOKENS = 4096
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
LLAMA_3B = {"model_type": "llama", "tie_word_embeddings": True, **dict(zip(SIZES, (3072, 8192, 28, 24, 128256)))}
# Mistral's window is as long as these rows, so it hides nothing.
MISTRAL_7B = {"model_type": "mistral", "sliding_window": None, **dict(zip(SIZES, (4096, 14336, 32, 32, 32000)))}
FIRST_CHECKPOINTED, FIRST_IN_BACKWARD, IN_8_BITS, LORA, QLORA = 3, 4, 6, 7, 8  # These number torchtune's rungs.
TORCHTUNE_RANK = 64  # The table does not give it.


def _analyzer(config: dict[str, Any]) -> Analyzer:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8}))
        return Analyzer(load_hf(folder, "bfloat16"))


def _request(compiler: str, optimizer: Optimizer, batch: int) -> Request:
    options = parse_options({"budget": "100%", "compiler": compiler, "tile": False})
    options = options.model_copy(update={"lazy_outputs": compiler == "inductor"})
    return Request(options, DEVICES["a100"], optimizer, TrainingLoop.PLAIN, batch=batch, seq=TOKENS, by_blocks=True)


def _errors(analyzer: Analyzer, request: Request, has_checkpoints: bool, real: tuple[float, float]) -> Row:
    planning = analyzer.plan(request)
    fastest = {index: part.candidates.fastest() for index, part in planning.model.calls.items()}
    choices = checkpointed(planning.model) if has_checkpoints else fastest
    assert choices and request.batch
    peak = planning.occupancy.memory(planning.peak(choices), list(choices.values()), None).job_bytes / GIB
    speed = request.batch * TOKENS / sum(choice.plan.seconds for choice in choices.values())
    return {"peak_gib": peak, "peak_error": peak / real[0] - 1, "speed": speed, "speed_error": speed / real[1] - 1}


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def torchtune(folder: Path) -> Iterator[Row]:
    analyzer = _analyzer(LLAMA_3B)
    for row in _rows(folder / "jobs_torchtune.csv"):
        rung = int(row["rung"])
        optimizer = Optimizer.ADAMW_8BIT if rung == IN_8_BITS else Optimizer.ADAMW_FUSED
        request = replace(
            _request("inductor" if rung else "eager", optimizer, 2),
            loop=TrainingLoop.IN_BACKWARD if FIRST_IN_BACKWARD <= rung < LORA else TrainingLoop.PLAIN,
            lora=TORCHTUNE_RANK if rung >= LORA else None,
            nf4=rung == QLORA,
        )
        real = float(row["peak_gib"]), float(row["tokens_per_s"])
        group = f"torchtune, Llama 3.2 3B, {'LoRA and QLoRA' if rung >= LORA else 'all weights'}"
        yield {"name": row["technique"], "group": group, **_errors(analyzer, request, rung >= FIRST_CHECKPOINTED, real)}


def fms(folder: Path) -> Iterator[Row]:
    """These are the rows of Mistral 7B with no fused kernels, and with 4-bit weights on one card only."""
    analyzer = _analyzer(MISTRAL_7B)
    for row in sorted(_rows(folder / "jobs_fms.csv"), key=lambda r: (r["peft"], r["kernels"] != "none", r["gpus"])):
        gpus, batch, nf4 = int(row["gpus"]), int(row["batch"]), row["kernels"] == "accelerated-peft-bnb"
        if row["model"] == "mistralai/Mistral-7B-v0.1" and (row["kernels"] == "none" or (nf4 and gpus == 1)):
            rank = int(row["rank"]) if row["rank"] else None
            request = replace(_request("eager", Optimizer.ADAMW, batch), lora=rank, nf4=nf4, gpus=gpus)
            name = f"{'QLoRA' if nf4 else 'LoRA' if rank else 'all weights'}, {gpus} x {batch} rows"
            real = int(row["peak_bytes"]) / GIB, float(row["tokens_per_s"])
            yield {"name": name, "group": "fms-acceleration, Mistral 7B", **_errors(analyzer, request, True, real)}


def measure(settings: Settings) -> list[Row]:
    assert settings.measurements
    most = 1 if settings.small else None
    return [row for jobs in (torchtune, fms) for row in islice(jobs(settings.measurements), most)]


def table(rows: Sequence[Row]) -> str:
    lines = []
    for group in dict.fromkeys(row["group"] for row in rows):
        peaks, speeds = ([row[key] for row in rows if row["group"] == group] for key in ("peak_error", "speed_error"))
        lines.append([group, str(len(peaks)), *(f"{min(each):+.0%} to {max(each):+.0%}" for each in (peaks, speeds))])
    return tables.markdown(["source", "jobs", "error of the peak", "error of tokens a second"], lines)


SUITE = Suite("the cost model beside published training jobs", measure, table, needs_measurements=True)
