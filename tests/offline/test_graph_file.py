import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import remat
from remat.offline import captured
from remat.offline.device import device_named
from remat.offline.loop import Optimizer, TrainingLoop
from remat.offline.replay import analyze_files
from remat.options import parse_budget
from remat.serialize import reading, schema, stream
from tests.offline import jobs
from tests.offline.jobs import LOOPS, analyze
from tests.step.models import Stack, batch, by_block, train
from tests.support import compiled, recomputed_ops

# The files in these folders were captured by earlier versions of remat, the first by 0.1.0. Never write them again:
# they prove that such files still open.
VERSION_1 = Path(__file__).parent / "version-1"
GRAPH = VERSION_1 / "graph-0.json"
VERSION_2 = Path(__file__).parent / "version-2"  # These are of a step with accumulation.
VERSION_3 = Path(__file__).parent / "version-3"  # These are of a head in tiles.
VERSION_4 = Path(__file__).parent / "version-4"  # These have blocks with their own plans, in two forwards.


def plans(report):
    return [(graph.plan.schedule, graph.calls) for graph in report.graphs], report.peak_bytes


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_captured_graph_gives_the_plans_of_live_runs_at_any_budget(tmp_path, compiler):
    model, (x,) = jobs.chain()
    compiled(model, compiler, budget="60%", capture=tmp_path)(x).backward()
    assert recomputed_ops()
    assert plans(analyze_files(tmp_path / "graph-0.json", None, None)) == plans(remat.report())
    model.zero_grad()
    compiled(model, compiler, budget="min")(x).backward()
    assert plans(analyze_files(tmp_path, parse_budget("min"), None))[0] == plans(remat.report())[0]


def test_a_folder_gives_the_plans_of_a_step_with_several_calls(tmp_path):
    train(by_block(Stack(), budget="2MiB", capture=tmp_path), batch(), steps=2)
    assert recomputed_ops()
    assert plans(analyze_files(tmp_path, None, None)) == plans(remat.report())
    assert remat.report().peak_bytes < analyze_files(tmp_path, parse_budget("100%"), None).peak_bytes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph-0.json", "step.json"]


def figures(report):
    return plans(report), report.budget_bytes, report.baseline_peak_bytes, report.accumulated_bytes


@pytest.mark.parametrize(
    ("job", "loop", "budget"),
    [
        (jobs.heavy, "accumulate", "min"),
        (jobs.heavy, "accumulate", "6MiB"),
        (jobs.heavy, "accumulate", "1GiB total"),
        (jobs.heavy, "hooks", "min"),
        (jobs.shared, "accumulate", "min"),
        (jobs.shared, "hooks", "min"),
    ],
)
@pytest.mark.slow
def test_a_capture_gives_the_plans_and_the_jobs_peak_of_its_own_loop(tmp_path, job, loop, budget):
    model, (x,) = job()
    step, _ = jobs.trained(model, x, loop, budget=budget, capture=tmp_path)
    replayed, live = analyze_files(tmp_path, None, None, Optimizer.ADAMW_FUSED), remat.report()
    assert figures(replayed) == figures(live)
    assert [graph.notes for graph in replayed.graphs] == [graph.notes for graph in live.graphs]
    predicted, measured = replayed.analysis.device_memory.peak_bytes, remat.measure(step).peak_bytes
    assert predicted == pytest.approx(measured, rel=0.01) if job is jobs.heavy else predicted >= measured


@pytest.mark.parametrize(("job", "budget"), [(jobs.heavy, "min"), (jobs.heavy, "6MiB"), (jobs.shared, "min")])
@pytest.mark.parametrize("captured_loop", ["plain", "hooks"])
@pytest.mark.slow
def test_a_capture_of_one_loop_gives_the_plans_of_another(tmp_path, job, budget, captured_loop):
    options = {"budget": budget, "compiler": "eager"}
    remat.analyze(*job(), capture=tmp_path, optimizer="none", **LOOPS[captured_loop], **options)
    for name, loop in (("accumulate", TrainingLoop.ACCUMULATE), ("hooks", TrainingLoop.IN_BACKWARD)):
        traced = remat.analyze(*job(), **LOOPS[name], **options)
        replayed = analyze_files(tmp_path, None, None, loop=loop)
        assert (plans(replayed), replayed.budget_bytes) == (plans(traced), traced.budget_bytes)
        assert replayed.analysis.device_memory.job_bytes == pytest.approx(
            traced.analysis.device_memory.job_bytes, rel=0.001 if job is jobs.heavy else 0.05
        )


def test_a_retained_graph_is_planned_as_one(tmp_path):
    model, (x,) = jobs.chain()
    run = compiled(model, budget="min", capture=tmp_path / "retained")
    for _ in range(3):
        model.zero_grad()
        run(x).backward(retain_graph=True)
    replayed = analyze_files(tmp_path / "retained", None, None)
    assert figures(replayed) == figures(remat.report())
    assert replayed.graphs[0].graph.retained
    assert replayed.graphs[0].playback.memory == remat.report().graphs[0].playback.memory


def test_a_directory_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    model, (x,) = jobs.chain()
    with pytest.raises(remat.RematError, match=r"cannot write .*graph-0\.json"):
        compiled(model, capture=tmp_path / "file")(x)
    assert torch.isfinite(model(x))


def test_files_of_version_1_open(capsys):
    step, stored = analyze(capsys, VERSION_1, "--json").json, json.loads((VERSION_1 / "step.json").read_text())
    assert (step["peak_bytes"], step["budget_bytes"]) == (stored["peak_bytes"], stored["budget_bytes"])
    assert len(step["graphs"]) == 2
    assert step["extra_flops"] > 0
    assert analyze(capsys, GRAPH, "--device", "a100", "--budget", "100%", "--json").json["extra_flops"] == 0


@pytest.mark.parametrize("flag", ["--accumulate", "--optimizer-in-backward"])
def test_a_file_of_version_1_says_what_it_cannot_tell_of_a_loop(capsys, flag):
    flags = (VERSION_1, "--json", "--budget", "min", "--optimizer", "adamw-fused")
    plain, found = analyze(capsys, *flags).json, analyze(capsys, *flags, flag).json
    trained = json.loads((VERSION_1 / "step.json").read_text())["trained_bytes"]
    assert found["peak_bytes"] == plain["peak_bytes"] + trained * (flag == "--accumulate")
    assert found["device_memory"]["optimizer_bytes"] == 2 * trained
    assert ["can leave the backward early" in " ".join(report["notes"]) for report in (plain, found)] == [False, True]


def test_files_of_version_2_open(capsys):
    step, stored = analyze(capsys, VERSION_2, "--json").json, json.loads((VERSION_2 / "step.json").read_text())
    assert step["accumulated_bytes"] == stored["trained_bytes"]
    assert step["peak_bytes"] == stored["peak_bytes"] + stored["trained_bytes"]


def test_files_of_version_3_open_and_their_loops_are_priced_for_another_device(capsys):
    step, stored = analyze(capsys, VERSION_3, "--json").json, json.loads((VERSION_3 / "graph-0.json").read_text())
    assert step["peak_bytes"] == stored["plan"]["peak_bytes"] and step["graphs"][0]["tiles"]
    assert 0 < step["least_extra_time"] <= step["extra_time"]
    moved = analyze_files(VERSION_3, parse_budget("min"), device_named("h100")).graphs[0]
    loop = next(op for op in moved.graph.ops if op.target == "remat.loop")
    launches = sum(kernel.runs for kernel in loop.body)
    assert launches > 8 and loop.seconds >= launches * device_named("h100").launch_seconds


def test_files_of_version_4_open_with_a_plan_for_each_call(capsys):
    stored, graph = (json.loads((VERSION_4 / name).read_text()) for name in ("step.json", "graph-0.json"))
    assert graph["other_plans"] and stored["order"]
    assert analyze(capsys, VERSION_4, "--json").json["peak_bytes"] == stored["peak_bytes"] <= stored["budget_bytes"]
    assert len(analyze_files(VERSION_4, None, None).plans) == 1 + len(graph["other_plans"])


def gradient(document):
    return next(value for value in document["tilings"][0]["values"] if value.get("parameters"))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("graph-0", lambda d: gradient(d).update(parameters=[9999]), "is not an input"),
        ("graph-0", lambda d: gradient(d).update(parameters=[-1]), "parameters.0"),
        ("graph-0", lambda d: gradient(d).update(kind="temporary"), "is not a gradient"),
        ("graph-0", lambda d: d["tilings"][0]["trained"][0].update(value=9999), "is not an input"),
        ("graph-0", lambda d: d["tilings"][0]["trained"].append(d["tilings"][0]["trained"][0]), "a value twice"),
        ("graph-0", lambda d: d["tilings"][0]["trained"][0].update(fates=["lost"]), "trained.0.fates.0"),
        ("graph-0", lambda d: d["trained_sizes"].pop(), "do not add up"),
        ("step", lambda d: d["trained_sizes"].append([1, 0]), "trained_sizes"),
        ("step", lambda d: d["gradients"][0].update(stage=99), "a stage that is missing"),
    ],
)
def test_a_damaged_field_of_version_2_is_named(capsys, tmp_path, name, damage, cause):
    path = shutil.copytree(VERSION_2, tmp_path / "graphs") / f"{name}.json"
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    status, out, err = analyze(capsys, path.parent)
    assert (status, out) == (2, "")
    assert f"{path} is damaged" in err and cause in err


def test_a_file_saved_by_a_windows_editor_reads_the_same(capsys, tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(json.dumps(json.loads(GRAPH.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert analyze(capsys, path, "--json").json == analyze(capsys, GRAPH, "--json").json


def cyclic(document):
    ops = document["tilings"][0]["ops"]
    ops[0]["inputs"], ops[0]["reads"] = ops[3]["outputs"], []
    return json.dumps(document)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda document: json.dumps(document)[:999], "is truncated"),
        (lambda document: "", "is truncated"),
        (lambda document: "[1, 2]", "is not a graph file"),
        (lambda document: json.dumps(document | {"version": 5}), "is of version 5"),
        (lambda document: json.dumps({"name": "gpt2"}), "is not a graph file"),
        (lambda document: json.dumps(document) + "{}", "more text follows"),
        (lambda document: json.dumps(document)[:-1] + ', "name": ""}', "name: Field is repeated"),
        (lambda document: json.dumps(document | {"notes": ["", 0]}), "is damaged: notes.1"),
        (lambda document: json.dumps(document | {"resident_bytes": "12"}), "is damaged: resident_bytes"),
        (lambda document: json.dumps(document | {"version": True}), "is damaged: version"),
        (lambda document: json.dumps(document | {"plan": None}), "is damaged: plan: Input should be an object"),
        (lambda document: '{"name": ' + "[" * 10**5, "nested too deeply"),
        (lambda document: '{"budget_bytes": ' + "9" * 10**5, "too many digits"),
        (cyclic, "cyclic"),
    ],
)
def test_a_damaged_file_gets_one_message(capsys, tmp_path, damage, cause):
    (tmp_path / "graph.json").write_text(damage(json.loads(GRAPH.read_text())))
    status, out, err = analyze(capsys, tmp_path / "graph.json")
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]


def test_a_file_past_a_limit_is_refused(capsys, tmp_path):
    path, document = tmp_path / "graph.json", json.loads(GRAPH.read_text())
    document["tilings"][0]["values"] = [{"name": "", "bytes": 0}] * (schema.MOST_NODES + 1)
    path.write_text(json.dumps(document))
    assert "at most 250000 items" in analyze(capsys, path).err
    with path.open("wb") as file:
        file.truncate(schema.MOST_FILE_BYTES + 1)
    assert "over the limit of 512 MiB" in analyze(capsys, path).err


def test_a_file_reads_the_same_in_any_order_through_a_small_window(capsys, tmp_path, monkeypatch):
    expected, path = analyze(capsys, GRAPH, "--json").json, tmp_path / "graph.json"
    path.write_text(json.dumps(json.loads(GRAPH.read_text()), sort_keys=True, indent=1) + " " * 5000)
    monkeypatch.setattr(stream, "LONGEST_ITEM", 1000)
    monkeypatch.setattr(stream, "CHUNK", 37)
    assert analyze(capsys, path, "--json").json == expected


def test_a_damaged_plan_is_refused_with_only_its_own_tiling_in_memory(capsys, tmp_path, monkeypatch):
    document, path, build = json.loads(GRAPH.read_text()), tmp_path / "graph.json", Mock(wraps=captured.graph_of)
    damage = {"tilings": document["tilings"][:1] * 3, "plan": document["plan"] | {"tiling": 2, "steps": []}}
    path.write_text(json.dumps(document | damage))
    monkeypatch.setattr(captured, "graph_of", build)
    assert "is not a plan for its graph" in analyze(capsys, path).err
    assert build.call_count == 1


def test_a_tiling_that_would_fill_the_memory_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(reading, "MOST_HELD_BYTES", 10_000)
    assert "of memory" in analyze(capsys, GRAPH).err


VALUES = '"tilings":[{"values":['
LONG_SHAPE = '{"name":"","bytes":0,"shape":[' + "300," * 10**5 + "1]},"
DAMAGE = {  # Each entry has the text that follows the header, and the text that is then repeated.
    "notes of the wrong type": ('"notes":[', "0,"),
    "too many notes": ('"notes":[', '"ab",'),
    "an unknown field": ('"extra":[', "[],"),
    "an array for a name": ('"name":[', "[[]],"),
    "a long name": ('"name":"\N{ROCKET}', "a"),
    "a shape of the wrong type": (VALUES + '{"shape":[' + '"",' * 2 * 10**6 + "0]}", " "),
    "many unknown fields": (VALUES + "{" + ",".join(f'"{n:x}":0' for n in range(900_000)) + "}", " "),
    "long shapes": (VALUES, LONG_SHAPE),
    "wide text": (VALUES, '{"name":"\N{ROCKET}' + "a" * 9999 + '","bytes":0},'),
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(
    ("name", "size"),
    [("notes of the wrong type", 2**24)]
    + [pytest.param(name, schema.MOST_FILE_BYTES, marks=pytest.mark.slow) for name in DAMAGE],
)
def test_a_large_damaged_file_is_refused_within_3_gb(tmp_path, name, size):
    path, (start, item) = tmp_path / "graph.json", DAMAGE[name]
    block = item.encode() * (2**20 // len(item))
    with path.open("wb") as file:
        file.write(f'{{"format":"remat-graph","version":1,{start}'.encode())
        while file.tell() + len(block) <= size:
            file.write(block)
    command = ["sh", "-c", 'ulimit -v 2900000; exec "$0" -m remat analyze "$1"', sys.executable, path]
    done = subprocess.run(command, capture_output=True, text=True)
    path.unlink()
    assert done.returncode == 2
    assert "is damaged" in done.stderr or "is not JSON" in done.stderr


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


ODD = [None, True, False, -1, 0, 1, 2**53, 2**70, 1e300, "", "input", "output", "rerun", "recompute", [], [0], {}]
FLAGS = ["backward", "ordered", "volatile", "offloadable", "ban", "keep", "wish", "mutates", "state_bytes"]
FLAGS += ["parameters", "released", "retained", "for_the_job"]
COMMANDS = [[], ["--budget", "min"], ["--device", "t4"], ["--accumulate"], ["--optimizer-in-backward"]]


def mutate(document, rng):
    node, key = rng.choice(list(places(document)))
    move = rng.randrange(5)
    if move == 0:
        del node[key]
    elif move == 1 and isinstance(node, list):
        node.insert(rng.randrange(len(node)), copy.deepcopy(node[key]))
    elif move == 2 and isinstance(node, dict):
        node[rng.choice(FLAGS)] = copy.deepcopy(rng.choice(ODD))
    else:
        node[key] = rng.randrange(40) if type(node[key]) is int and move == 3 else copy.deepcopy(rng.choice(ODD))


@pytest.mark.parametrize(
    "stored", [pytest.param(VERSION_1, marks=pytest.mark.slow), VERSION_2], ids=lambda path: path.name
)
def test_no_mutation_of_a_file_crashes_the_command(capsys, tmp_path, stored):
    statuses = set()

    @settings(max_examples=150)
    @given(st.randoms(use_true_random=True), st.sampled_from(COMMANDS))
    def check(rng, flags):
        folder = shutil.copytree(stored, tmp_path / "graphs", dirs_exist_ok=True)
        path = folder / rng.choice(["graph-0.json", "graph-1.json", "step.json"])
        document = json.loads(path.read_text())
        for _ in range(rng.randint(1, 2)):
            mutate(document, rng)
        path.write_text(json.dumps(document))
        status, _, err = analyze(capsys, rng.choice([path, folder]), *flags, "--html", tmp_path / "plan.html")
        assert "--traceback" not in err
        statuses.add(status)

    check()
    assert statuses >= {0, 2}
