"""Tests `remat run`, started as a user's shell would start it."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.workloads.trl_jobs import SMALL, Size, llama, tokenizer

REMAT = [sys.executable, "-m", "remat", "run"]
# This stands in for transformers. It shows what a trainer is given, without the seconds that the real one takes.
TRAINER = "class Trainer:\n    def __init__(self, model=None, callbacks=None): print([vars(c) for c in callbacks])"
CALLBACK = """
import sys, types
sys.modules['remat.trainer'] = types.SimpleNamespace(RematCallback=types.SimpleNamespace)
from transformers.trainer import Trainer
"""


def run(*words, cwd=None, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.run([*REMAT, *words], cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def test_a_child_process_gives_its_trainer_the_options_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text(TRAINER)
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    (tmp_path / "job.py").write_text(CALLBACK + "assert customized; Trainer(None, [])")
    launcher = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'job.py']))"
    flags = ["--budget", "6 gb", "--keep", "*.mlp", "--no-tile", "--no-lazy-outputs", "--offload", "spill"]
    done = run(*flags, "--", sys.executable, "-c", launcher, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    options = {"budget": "6 gb", "keep": ["*.mlp"], "offload": str(tmp_path / "spill"), "lazy_outputs": False}
    assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{[options | {'tile': False}]}\n")


def test_the_commands_words_and_exit_status_are_passed_on_and_no_trainer_is_warned_of(tmp_path):
    script = "import sys; print(sys.argv[1:]); sys.exit(7)"
    done = run("--", sys.executable, "-c", script, "--budget", "--", "a b; $HOME", TMPDIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (7, "['--budget', '--', 'a b; $HOME']\n")
    assert "made no Trainer" in done.stderr and not list(tmp_path.iterdir())


def test_a_signal_reaches_the_command():
    script = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    with subprocess.Popen([*REMAT, "--", sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 9


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--budget", "lots", "--", "true"], 2, "option 'budget' cannot be 'lots'"),
        (["--budget", "min"], 2, "no command to run"),
        (["--", "no-such-command"], 127, "cannot run 'no-such-command'"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(words, status, message):
    done = run(*words)
    assert done.returncode == status and message in done.stderr


JOB = """
model_name_or_path: model
dataset_name: data
output_dir: output
max_steps: 2
save_steps: 2
logging_steps: 1
per_device_train_batch_size: 2
use_peft: true
use_cpu: true
bf16: false
report_to: none
"""


# A rank on gloo can hang as it frees a trainer whose process group has been destroyed, so this leaves the group alone.
SCRIPT = """
import runpy, transformers
transformers.Trainer.end = lambda self: None
runpy.run_module("trl.scripts.sft", run_name="__main__")
"""


def two_ranks(launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if launcher == "torchrun":
        return [launcher, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [launcher, "launch", "--multi_gpu", "--num_processes=2", "--main_process_port", port]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["trl", "torchrun", "accelerate"])
def test_a_job_in_yaml_trains_with_remat(launcher, tmp_path):
    size = Size(**vars(SMALL) | {"layers": 2})
    for part in (llama(size), tokenizer(size)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text(
        "".join(json.dumps({"text": f"w2 w{n} w4"}) + "\n" for n in range(3, 19))
    )
    (tmp_path / "job.yaml").write_text(JOB)
    (tmp_path / "sft.py").write_text(SCRIPT)
    command = ["trl", "sft"] if launcher == "trl" else [*two_ranks(launcher), "sft.py"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["--budget", "1GiB", "--compiler", "eager"]
    done = run(*flags, "--", *command, "--config", "job.yaml", cwd=tmp_path, PATH=path, GLOO_SOCKET_IFNAME=loopback)
    assert done.returncode == 0 and "made no Trainer" not in done.stderr, done.stderr[-4000:]
    history = json.loads((tmp_path / "output/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert " in a budget of 1 GiB" in history[0]["remat"]
