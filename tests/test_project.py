"""Tests the layers of the code, the docs' snippets, and the packages that users install."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import namedtuple
from importlib import import_module
from pathlib import Path

import pytest
import torch

import remat
from remat.cli import main
from remat.options import Options
from remat.plan.cost.devices import DEVICES
from tests.support import WithLoss, mlp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_module_has_one_name():
    """A second name would make a second copy of its classes, and register its ops twice."""
    assert import_module("remat.reporting.model") and callable(remat.report)
    with pytest.raises(ImportError, match=r"as remat\.passes"):
        import_module("passes.emit")


def test_graph_files_are_analysed_and_the_step_planner_loads_without_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import remat.plan.step; from remat.cli import main; "
        "sys.exit(main(['analyze', sys.argv[1], '--budget', 'auto', '--device', 'h100', '--html', 'plan.html']))"
    )
    output = run(sys.executable, "-c", script, ROOT / "tests/offline/version-1", cwd=tmp_path)
    assert "Fits" in output and (tmp_path / "plan.html").exists()


def test_only_the_adapter_names_private_torch_modules():
    sources = [*ROOT.glob("remat/**/*.py"), *ROOT.glob("passes/**/*.py")]
    naming = {
        path.parent.name for path in sources if any(re.match(r"torch(\.\w+)*\._", name) for name in imports(path))
    }
    assert naming == {"adapter"}


Output = namedtuple("Output", "loss")


class Regression(WithLoss):
    def __init__(self):
        super().__init__(mlp())

    def forward(self, x):
        return Output(super().forward(x))


@pytest.mark.filterwarnings("error:.*over the budget")
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_the_snippets_of_a_page_run(page, tmp_path, monkeypatch):
    """Every page may take a `model` and a `batch` for granted."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet", "model": Regression(), "batch": {"x": torch.randn(256, 32)}}
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_graph_files_schema_is_current():
    writer = runpy.run_path(str(ROOT / "docs/write_schema.py"))
    assert json.loads(writer["PATH"].read_text()) == writer["schema"](), "run `python docs/write_schema.py`"


def test_the_reference_has_every_public_name_option_and_flag(capsys):
    for command in ("analyze", "run"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    usages = re.findall(r"usage: .*?\n\n", capsys.readouterr().out, re.DOTALL)
    flags = set(re.findall(r"--[a-z][a-z-]*", "".join(usages)))
    assert {"--max-batch", "--no-progress"} <= flags
    named = set(re.findall(r"`([\w-]+)", (ROOT / "docs/reference.md").read_text()))
    assert {*remat.__all__, *Options.model_fields, *flags} - named == set()


def test_the_cost_model_lists_every_card():
    page = (ROOT / "docs/analyze.md").read_text()
    assert [name for name in DEVICES if name != "cpu" and f"`{name}`" not in page] == []


JOB = """
import torch

def make():
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers), (torch.randn(512, 32),)

if __name__ == "__main__":
    model, inputs = make()
    torch.compile(model, backend="remat", options={"budget": "70%"})(*inputs).sum().backward()
    import remat
    print(remat.__file__, remat.report().extra_flops > 0)
"""


def run(*command, cwd):
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "clone", cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.slow
def test_the_wheel_has_one_top_level_name_its_types_and_its_licence(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"remat"}
    assert {"remat/py.typed", "remat/passes/codegen/emit.py"} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_trains_and_analyses_outside_the_checkout(sources, kind, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", sources[kind], cwd=tmp_path)
    # The dependencies are borrowed, since torch is gigabytes. A path entry runs none of that folder's editable hooks.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "job.py").write_text(JOB)
    assert re.fullmatch(rf"{re.escape(str(tmp_path))}/env/.* True\n", run(python, "job.py", cwd=tmp_path))
    assert "peak_bytes" in run(tmp_path / "env/bin/remat", "analyze", "job.py:make", "--json", cwd=tmp_path)
