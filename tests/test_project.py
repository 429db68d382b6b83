"""Checks the documentation and the package layout."""

import ast
import doctest
import graphlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import pcp_core as pcp
from pcp_core.cli import app
from pcp_core.converter.plan import Plan
from pcp_core.plugins import hookspecs
from pcp_core.recipes.loading import load_recipe
from tests.benchmarks import study
from tests.commands import run_cli
from tests.toy_data import write_data

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = [*ROOT.glob("pcp_core/**/*.py"), *ROOT.glob("pcp_plugins/**/*.py")]
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# A package imports only from those before it.
IMPORT_ORDER = [
    *("errors", "utils", "reporting", "geometry", "strategy", "task"),
    *("engine", "plugins", "layers", "converter", "streaming", "masking"),
    *("models", "formats", "data"),
    *(
        "recipes",
        "runs",
        "catalog",
        "inference",
        "training",
        "testing",
        "exporting",
        "benchmark",
        "analysis",
        "adaptation",
    ),
    *("comparison", "factory", "cli"),
]


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# The page on textures downloads a model, so it is tested separately.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if list_code_blocks(p, "python") and p != "textures.md"]
)
def test_python_examples_run(page, working_directory, shorten_timings):
    for code in list_code_blocks(page, "python"):
        exec(code, {"__name__": __name__})


def list_commands(page):
    lines = "".join(list_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pcp ")]


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_documented_commands_parse(page):
    for arguments in list_commands(page):
        command = typer.main.get_command(app)
        while arguments and arguments[0] in getattr(command, "commands", ()):
            command = command.commands[arguments.pop(0)]
        assert command.name
        command.make_context(command.name, arguments)


def test_seams_guide_commands_succeed(working_directory):
    write_data(working_directory, 4)
    Path("photos/red").rename("slices")
    Path("masks/red").rename("truth")
    Path("net.py").write_text(
        "from torch import nn\n"
        "def UNet(): return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 1, 1))"
    )
    torch.save(pcp.create_model("net.py:UNet").state_dict(), "net.pt")
    for arguments in list_commands("seams.md"):
        result = run_cli(*arguments, *["--steps", 2, "--force"] * (arguments[0] == "convert"))
        assert result.exit_code == 0, result.stderr
    assert "multiples of 1×1 pixels, and drop 1×1" in result.stdout


def test_yaml_examples_are_valid(working_directory):
    for page in ("recipes.md", "converting.md"):
        Path(f"{page}.yaml").write_text(list_code_blocks(page, "yaml")[0])
    assert load_recipe("recipes.md.yaml").layers == {"conv1": "reflect"}
    assert Plan.parse_text("converting.md.yaml").exclude == "conv1"


def test_every_hook_and_public_name_is_documented():
    assert all(
        f"`{name}(" in PAGES["plugins.md"] for name in dir(hookspecs) if name.startswith("pcp_")
    )
    for name in pcp.__all__:
        assert getattr(pcp, name)
        assert re.search(rf"[.`]{name}\b", PAGES["reference.md"]), name


def test_study_tables_match_stored_scores():
    assert "<!-- table" in PAGES["study.md"]
    assert study.replace_tables(PAGES["study.md"]) == PAGES["study.md"]


def test_ci_runs_readme_test_command():
    (command,) = [line for line in PAGES["README.md"].splitlines() if "bin/pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


def test_imports_follow_layer_order():
    get_level = IMPORT_ORDER.index
    public_names = {"pcp_core", *pcp.__all__}
    for path in ROOT.glob("pcp_core/**/*.py"):
        package = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in iterate_imports(path):
            assert not name.startswith("pcp_plugins"), path
            # Through the public names, any module could import any other.
            is_public = name.removeprefix("pcp_core.") in public_names
            assert package == "cli" or not is_public, (path, name)
            if name.startswith("pcp_core.") and not package.startswith("__"):
                assert get_level(name.split(".")[1]) <= get_level(package), (path, name)
    for path in ROOT.glob("pcp_plugins/**/*.py"):
        assert not any(name.startswith("pcp_core.") for name in iterate_imports(path)), path


def test_modules_have_no_import_cycle():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in SOURCE_PATHS}
    graph = {
        module: {
            m
            for name in iterate_imports(path)
            for m in (name, name.rpartition(".")[0])
            if m in paths
        }
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(paths)


def test_source_files_have_at_most_300_lines():
    assert not [path for path in SOURCE_PATHS if len(path.read_text("utf-8").splitlines()) > 300]


@pytest.mark.parametrize("name", [n for n in pcp.__all__ if inspect.isfunction(getattr(pcp, n))])
def test_public_function_has_a_runnable_example(
    name, working_directory, shorten_timings, disable_plotting, register_strategies
):
    (example,) = doctest.DocTestFinder().find(
        getattr(pcp, name), name, globs={"pcp": pcp, "torch": torch}
    )
    assert example.examples
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0
