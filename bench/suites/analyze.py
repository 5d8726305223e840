"""These suites run `remat analyze` on models of real sizes. All of their peaks are predictions."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness import tables
from bench.harness.processes import cpu_seconds
from bench.harness.results import ROOT, Row, Settings, Suite, recording

PICTURE = "plan.png"
LLAMA_8B = ROOT / "examples" / "llama-8b.json"
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
# These say how each model differs from the 8B.
MODELS = {"8B": {}, "3B": {"tie_word_embeddings": True, **dict(zip(SIZES, (28, 3072, 8192, 24)))}}
SMALL = {"vocab_size": 512, **dict(zip(SIZES, (2, 128, 256, 8)))}
COMMON_FLAGS = "--batch 2 --optimizer adamw-fused --lazy-outputs --budget min"
# Each job has a model, further flags, and the peak in GiB that torchtune's README gives for it.
TORCHTUNE = {
    "Llama 3.2 3B, A100": ("3B", "--seq 4096 --device a100", 24.9),
    "with the optimizer in the backward": ("3B", "--seq 4096 --device a100 --optimizer-in-backward", 23.1),
    "Llama 3.1 8B, LoRA, RTX 4090": ("8B", "--seq 2048 --device rtx4090 --lora 8", 16.2),
    "with QLoRA": ("8B", "--seq 2048 --device rtx4090 --lora 8 --quantize nf4", 7.4),
}
PAGE_FLAGS = "--device rtx4090 --seq 8192 --lora 16 --quantize nf4 --lazy-outputs"


def _analyze(model: str, flags: Sequence[str], folder: Path, small: bool) -> Row:
    """Run the command with its cache in the folder, and return its figures."""
    config = folder / f"llama-{model.lower()}.json"
    config.write_text(json.dumps(json.loads(LLAMA_8B.read_text()) | MODELS[model] | (SMALL if small else {})))
    command = [sys.executable, "-m", "remat", "analyze", f"hf:{config.name}", *flags, "--json"]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    start = cpu_seconds()
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE)
    if not done.stdout:
        raise RuntimeError(f"remat analyze ended with status {done.returncode}")
    answer = json.loads(done.stdout)
    memory = answer["device_memory"]
    return {
        "job_bytes": memory["total_bytes"] - memory["slack_bytes"],
        "extra_flops": answer["extra_flops"],
        "cpu_seconds": cpu_seconds() - start,
    }


def _beside_torchtune(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, flags, published) in TORCHTUNE.items():
            with recording(name, rows) as row:
                row["published_gib"] = published
                row.update(_analyze(model, f"{COMMON_FLAGS} {flags}".split(), Path(folder), settings.small))
    return rows


def _page(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder, recording("Llama 3.1 8B, QLoRA, 8,192 tokens, RTX 4090", rows) as row:
        page = Path(folder, "plan.html")
        row.update(_analyze("8B", [*PAGE_FLAGS.split(), "--html", str(page)], page.parent, settings.small))
        _take_picture(page, settings.folder / PICTURE)
    return rows


def _take_picture(page: Path, picture: Path) -> None:
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        print(f"{picture.name} is not drawn, since Chromium is not installed.", file=sys.stderr)
        return
    flags = ["--headless", "--hide-scrollbars", "--window-size=1240,1000", f"--user-data-dir={page.parent}/browser"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium does not start as root without this.
    command = [browser, *flags, "--disable-background-networking", f"--screenshot={picture}", page.as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def table(rows: Sequence[Row]) -> str:
    columns: tables.Columns = {
        "published_gib": ("torchtune measured, GiB", str),
        "job_bytes": ("remat predicts, GiB", tables.gibibytes),
        "extra_flops": ("extra FLOPs", "{:.0%}".format),
        "cpu_seconds": ("answered in, s", "{:.0f}".format),
    }
    return tables.table_of(rows, "job", columns)


TORCHTUNE_SUITE = Suite("remat's predicted peaks beside torchtune's published ones", _beside_torchtune, table)
PAGE_SUITE = Suite("the time of a first `remat analyze`, and a picture of its page", _page, table)
