import ast
from pathlib import Path

import pytest

import torchrl_ext

PACKAGE = Path(torchrl_ext.__file__).parent
BELOW = {"host", "common"}
FOR_HOOKS = {*BELOW, "loop", "fixes", "attach"}
MAY_IMPORT = {
    "host": {"common"},
    "common": set(),
    "sampling": BELOW,
    "trace": BELOW,
    "loop": BELOW,
    "fixes": {*BELOW, "loop"},
    "attach": {*BELOW, "loop", "fixes"},
    "rules": {*FOR_HOOKS, "sampling"},
    "value": {*FOR_HOOKS, "rules", "sampling"},
    "throttle": {*FOR_HOOKS, "rules"},
    "ratio": {*FOR_HOOKS, "rules"},
    "loop_check": {*FOR_HOOKS, "rules", "ratio"},
    "collect": {*FOR_HOOKS, "trace"},
    "update": {*FOR_HOOKS, "trace"},
    "episodes": FOR_HOOKS,
    "resume": FOR_HOOKS,
}


def imports_of(package):
    for file in (PACKAGE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def test_only_the_public_names_lie_at_the_top():
    assert [file.name for file in PACKAGE.glob("*.py")] == ["__init__.py"]
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == {*MAY_IMPORT, "explain"}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_no_feature_imports_another(package):
    ours = {name.split(".")[1] for name in imports_of(package) if name.startswith("torchrl_ext.")}
    assert ours - {package} <= MAY_IMPORT[package]
