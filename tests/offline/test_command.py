import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.offline import jobs
from tests.offline.jobs import HERE, analyze

CHAIN = f"{HERE}:chain"


def test_help_does_not_import_torch():
    code = "import sys; from remat.cli import main\ntry: main(['--help'])\nfinally: print('torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "analyze" in out
    assert out.endswith("False\n")


def test_the_answer_comes_first_then_the_frontier_then_the_peak(capsys):
    status, out, err = analyze(capsys, f"{jobs.__file__}:chain", "--budget", "60 %", "--device", "NVIDIA H100")
    headings = ["Fits a budget", "optimizer state", "The frontier", "Live at the peak", "By module"]
    assert (status, out.index(headings[0])) == (0, 0)
    assert sorted(headings, key=out.index) == headings
    assert "support.py:" in out
    assert "Tracing" in err


def test_json_is_all_that_is_printed_and_the_status_says_whether_it_fits(capsys):
    fitting, too_small = (analyze(capsys, CHAIN, "--json", "--budget", budget) for budget in ("60%", "1 kb"))
    assert (fitting.status, too_small.status) == (0, 1)
    assert too_small.json["peak_bytes"] < fitting.json["peak_bytes"] <= 0.6 * fitting.json["baseline_peak_bytes"]
    assert too_small.json["extra_flops"] > fitting.json["extra_flops"] > 0


def test_a_model_larger_than_the_device_is_analysed_and_does_not_fit(capsys):
    found = analyze(capsys, f"{HERE}:terabyte", "--device", "h100", "--budget", "100%", "--json")
    assert found.status == 1
    assert found.json["device_memory"]["optimizer_bytes"] > 2 * 4 * 2**40


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(capsys):
    flags = ("--budget", "1MiB", "--json", "--compiler", "eager")
    largest = analyze(capsys, CHAIN, *flags, "--max-batch").json["max_batch"]
    assert [analyze(capsys, CHAIN, *flags, "--batch", batch).status for batch in (largest, largest + 1)] == [0, 1]


def test_explain_gives_each_values_decision_size_cost_and_dtype(capsys):
    flags = ("--budget", "min", "--autocast", "bf16", "--explain", "tanh", "--json")
    rows = analyze(capsys, CHAIN, *flags).json["explained"]
    assert {row["fate"].split()[0].strip(",") for row in rows} == {"saved", "recomputed"}
    assert all((row["autocast"], row["bytes"]) == ("bfloat16", 512 * 32 * 2) for row in rows)
    assert all(row["seconds"] and row["reason"] for row in rows)


def test_compare_adds_pytorchs_partitioner(capsys):
    found = analyze(capsys, CHAIN, "--budget", "min", "--compare", "--json").json
    assert found["pytorch"][0]["extra_flops"] == 0 < found["pytorch"][-1]["extra_flops"]
    assert found["peak_bytes"] < min(plan["peak_bytes"] for plan in found["pytorch"])


def test_a_hugging_face_model_is_built_from_its_config_alone(capsys, tmp_path):
    transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64).save_pretrained(tmp_path)
    found = analyze(capsys, f"hf:{tmp_path}", "--batch", 4, "--seq", 256, "--budget", "80%", "--json")
    assert found.status == 0
    assert found.json["baseline_peak_bytes"] > 4 * 256 * 256 * 4


def test_a_modules_name_stays_text(capsys):
    out = analyze(capsys, f"{HERE}:awkwardly_named", "--budget", "min").out
    assert "[red]" in out
    assert "<script>" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([f"{HERE}:missing"], "has no function 'missing'"),
        (["nowhere.py:make"], "there is no file nowhere.py"),
        ([jobs.__file__], "name the function"),
        (["nowhere.json"], "there is no file or folder"),
        (["hf:./nowhere"], "there is no config"),
        ([f"{HERE}:throws_when_built"], "raised KeyError at jobs.py:"),
        ([f"{HERE}:throws_when_called"], "the model raised RuntimeError"),
        ([f"{HERE}:returns_only_a_model"], "must return a model and its inputs"),
        ([f"{HERE}:has_no_gradient"], "no gradient"),
        ([CHAIN, "--device", "h1000"], "unknown device 'h1000'. The devices are cpu,"),
        ([CHAIN, "--device", "NVIDIA GeForce RTX 4060 Ti"], '--budget "16GiB total"'),
        ([CHAIN, "--budget", "lots"], "option 'budget' cannot be 'lots'"),
        (["~no-such-user/x.json"], "names no user's home directory"),
        (["hf:~no-such-user/x"], "names no user's home directory"),
        ([CHAIN, "--autocast", "int8"], "autocast cannot be 'int8'"),
        ([CHAIN, "--optimizer", "adamw16"], "unknown optimizer 'adamw16'. The optimizers are adamw,"),
        ([CHAIN, "--accumulate", "--optimizer-in-backward"], "choose either"),
        ([CHAIN, "--explain", "nothing"], "matches no module"),
        ([CHAIN, "--max-batch"], "needs a size to fit"),
        (["hf:./nowhere", "--max-seq"], "--max-seq needs a size to fit"),
        (["hf:./nowhere", "--max-seq", "--max-batch"], "cannot go with --max-batch"),
        ([CHAIN, "--max-seq", "--device", "t4"], "--max-seq is for hf: targets"),
        ([CHAIN, "--lora", "eight"], "--lora cannot be 'eight'. It takes a whole number"),
        ([CHAIN, "--gpus", "0"], "--gpus cannot be '0'"),
        ([Path(__file__).parent / "version-2", "--gpus", "2"], "--gpus needs a model to trace"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(capsys, tmp_path, args, cause):
    status, out, err = analyze(capsys, *args, "--html", tmp_path / "plan.html")
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert cause in err.splitlines()[-1]
    assert "Traceback" not in err


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parent / "version-1", "graphs")
    shutil.copy("graphs/graph-0.json", "graph.html")
    Path("link.html").symlink_to("graphs/graph-0.json")
    Path("hard.html").hardlink_to("graphs/graph-1.json")
    Path("job.py").write_text("from tests.offline.jobs import chain\n")
    Path("data.txt").write_text("read by the job")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("target", "page"),
    [
        ("graphs/graph-0.json", "graphs/../graphs/graph-0.json"),
        ("graphs/graph-0.json", "link.html"),
        ("graphs/step.json", "hard.html"),
        ("graphs", "graphs/step.json"),
        ("graph.html", "graph.html"),
        ("job.py:chain", "job.py"),
        ("job:chain", "job.py"),
        ("job.py:chain", "data.txt"),
    ],
)
def test_a_page_never_replaces_an_input(capsys, inputs, target, page):
    before = inputs()
    status, _, err = analyze(capsys, target, "--html", page)
    assert (status, inputs()) == (2, before)
    assert "--html would overwrite" in err


@pytest.mark.parametrize("page", ["plan.html", "plan", "graphs/plan.html"])
def test_a_page_replaces_an_earlier_one(capsys, inputs, page):
    for budget in ("100%", "90%"):
        before = inputs()
        assert analyze(capsys, "graphs", "--html", page, "--budget", budget).status == 0
        assert inputs() != before
