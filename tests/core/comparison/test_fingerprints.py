import sys
from pathlib import Path

import pytest

import pcp_core as pcp
from pcp_core.comparison.fingerprints import compute_fingerprints, list_changed_code
from pcp_core.comparison.source_hashes import hash_reference
from pcp_core.plugins.registry import get_plugin_manager
from pcp_core.recipes.loading import load_recipe

SOURCES = {
    "network.py": '''"""A docstring."""
import blocks_a
from package_b import Head
from torch import nn
WIDTH, UNUSED = 8, None
TABLE = {}
TABLE["key"] = 11
TABLE.update(other=12)
def register(cls): TABLE[cls.__name__] = cls
@register
class Registered: size = 13
def build(x):
    """Builds."""
    from lazy_c import DEPTH  # a comment
    return nn.Sequential(blocks_a.Block(WIDTH), Head(TABLE, register, DEPTH, x))
def build_other(): return 21
x = compare(seeds=22)
''',
    "blocks_a.py": "class Block: kernel = 14\nif __name__ == '__main__': print(23)",
    "package_b/__init__.py": "from .heads import *\nfrom . import unrelated",
    "package_b/heads.py": "from .base import Base\nclass Head(Base): pass\nclass Other: n = 24",
    "package_b/base.py": "class Base: gain = 15",
    "package_b/unrelated.py": "VALUE = 25",
    "lazy_c.py": "DEPTH = 16",
}
PLUGIN = """import pcp_core as pcp
class Constant(pcp.RatioStrategy):
    name = "constant_ratio"
    def ratio(self, taps): return taps.real * {}
@pcp.hookimpl
def pcp_strategies(): return [Constant]
"""


def write_files(sources):
    for name, text in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("reference", ["network.py:build", "network:build"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        *[(number, "99", ["network"]) for number in ("8", "11", "12", "13")],
        ("from torch", "from other", ["network"]),
        ("14", "99", ["blocks_a"]),
        ("15", "99", ["package_b.base"]),
        ("16", "99", ["lazy_c"]),
        *[(text, "99", []) for text in ("21", "22", "23", "24", "25", "Builds", "a comment")],
        ("\n", "\r\n\r\n", []),
    ],
)
def test_hash_covers_exactly_the_reachable_code(reference, old, new, expected, working_directory):
    write_files(SOURCES)
    before = hash_reference(reference, [working_directory])
    write_files({name: text.replace(old, new) for name, text in SOURCES.items()})
    after = hash_reference(reference, [working_directory])
    assert [name for name in before | after if before.get(name) != after.get(name)] == expected


def test_own_code_has_no_fingerprint():
    assert compute_fingerprints(load_recipe("quickstart"), ["apcp"], ["card", "srresnet"]) == {}


def test_plugin_source_and_version_are_named(working_directory, monkeypatch, register_strategies):
    def install_plugin(version, factor):
        metadata = f"Metadata-Version: 2.1\nName: pcp-constant\nVersion: {version}\n"
        entry_points = "[pcp]\nconstant = pcp_constant\n"
        files = {"METADATA": metadata, "entry_points.txt": entry_points}
        write_files({f"pcp_constant-1.dist-info/{name}": text for name, text in files.items()})
        write_files({"pcp_constant.py": PLUGIN.format(factor)})
        monkeypatch.syspath_prepend(working_directory)
        get_plugin_manager.cache_clear()
        fingerprints = compute_fingerprints(load_recipe("quickstart"), ["constant_ratio"], [])
        del sys.modules["pcp_constant"]
        return fingerprints

    first = install_plugin("1.0", 1)
    assert list_changed_code(first, install_plugin("1.0", 1)) == []
    assert list_changed_code(first, install_plugin("1.1", 2)) == [
        "padding strategy 'constant_ratio' "
        "(pcp_constant differs, pcp-constant 1.0 is now pcp-constant 1.1)"
    ]


def test_generator_plugin_is_covered(register_strategies):
    recipe, fingerprints = load_recipe("quickstart", ["data.train=generated:ramps"]), []
    for slope in (1, 2):
        generator = type("Ramps", (), {"name": "ramps", "slope": slope, "__module__": "notebook"})
        get_generators = pcp.hookimpl(lambda _, generator=generator: [generator])
        get_plugin_manager.cache_clear()
        register_strategies(plugin=type("Plugin", (), {"pcp_generators": get_generators})())
        fingerprints.append(compute_fingerprints(recipe, [], []))
    (change,) = list_changed_code(*fingerprints)
    assert "'ramps' (class Ramps differs)" in change


def test_lazy_attribute_is_covered_by_its_module(working_directory):
    hashes = []
    for value in (1, 2):
        write_files({"lazy_d.py": f"def __getattr__(name): return {value}"})
        hashes.append(hash_reference("lazy_d:build", [working_directory])["lazy_d"])
    assert hashes[0] != hashes[1]


def test_data_source_is_found_relative_to_data_root(working_directory):
    recipe = load_recipe("quickstart", ["data.root=root", "data.train=source.py:load"])
    write_files({"root/source.py": "def load(): return [1]"})
    first = compute_fingerprints(recipe, [], [])
    write_files({"root/source.py": "def load(): return [2]"})
    changes = list_changed_code(first, compute_fingerprints(recipe, [], []))
    assert changes == ["data.train.path (source differs)"]
