import ast
from pathlib import Path

import pytest

import torchrl_ext

PACKAGE = Path(torchrl_ext.__file__).parent
BELOW = {"host", "common"}
MAY_IMPORT = {
    "host": {"common"},
    "common": set(),
    "sampling": BELOW,
    "trace": BELOW,
    "loop": BELOW,
    "fixes": {*BELOW, "loop"},
    "rules": {*BELOW, "loop", "fixes", "sampling"},
    "value": {*BELOW, "loop", "fixes", "rules", "sampling"},
    "throttle": {*BELOW, "loop", "fixes", "rules"},
    "ratio": {*BELOW, "loop", "fixes", "rules"},
    "loop_check": {*BELOW, "loop", "fixes", "rules", "ratio"},
    "collect": {*BELOW, "loop", "fixes", "trace"},
    "update": {*BELOW, "loop", "fixes", "trace"},
    "episodes": {*BELOW, "loop", "fixes"},
    "resume": {*BELOW, "loop", "fixes"},
}


# These put the fixes in force, so they lie above fixes/, unlike the rest of loop/.
ABOVE_FIXES = {PACKAGE / "loop/attachment.py", PACKAGE / "loop/hook.py"}


def imports_of(package):
    for file in set((PACKAGE / package).rglob("*.py")) - ABOVE_FIXES:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level
                yield from (f"{node.module}.{each.name}" for each in node.names)
            elif isinstance(node, ast.Import):
                yield from (each.name for each in node.names)


def test_only_the_public_names_lie_at_the_top():
    assert [each.name for each in PACKAGE.glob("*.py")] == ["__init__.py"]
    assert {each.parent.name for each in PACKAGE.glob("*/__init__.py")} == {*MAY_IMPORT, "explain"}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_no_feature_imports_another(package):
    ours = {name.split(".")[1] for name in imports_of(package) if name.startswith("torchrl_ext.")}
    assert ours - {package} <= MAY_IMPORT[package]
