"""Know whether the installed TorchRL is the one whose code the fast path copies.

For each method that the fast path does not run, ``fingerprints.json`` holds a digest of its source,
and one for each function that is skipped along with it. ``make fingerprints`` writes that file.
"""

import ast
import hashlib
import inspect
import json
import linecache
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import resources
from types import CodeType

from torchrl_ext.common.findings import warn
from torchrl_ext.common.origins import is_library_code, overridden

FILE = resources.files("torchrl_ext.host") / "fingerprints.json"
_STORED = json.loads(FILE.read_text("utf-8"))
RELEASE: str = _STORED["torchrl"]
FINGERPRINTS: dict[str, dict[str, str]] = _STORED["methods"]
BY_PLACE: dict[str, str] = _STORED["places"]
"""The same digests by ``place_of``, so that the release itself need not be parsed."""

# These parts of a syntax tree do not change what a function does.
_IGNORED_FIELDS = frozenset({"annotation", "returns", "type_comment", "type_params", "kind"})


def fallback_reason(owner: object, *names: str) -> str | None:
    """Say why the fast path may not stand in for these methods of a TorchRL object.

    Returns None if no user has replaced them, and their code is what the fast path was copied from.
    """
    if name := overridden(owner, *names):
        return f"{name} is overridden"
    return _difference(type(owner), names)


def can_bypass(owner: object, *names: str) -> bool:
    """Whether there is no ``fallback_reason``. It warns, once, of code that TorchRL has changed."""
    if overridden(owner, *names):
        return False
    if difference := _difference(type(owner), names):
        _warn_once(f"a part of the fast path is off, because {difference}.")
    return not difference


@cache
def _warn_once(message: str) -> None:
    warn(message)


def _difference(cls: type, names: tuple[str, ...]) -> str | None:
    for name in names:
        if changed := changed_function(getattr(cls, name)):
            return (
                f"{changed.partition(':')[2]} differs from the code of TorchRL {RELEASE} that the "
                f"fast path copies. For full speed, upgrade torchrl_ext or use torchrl=={RELEASE}"
            )
    return None


@cache
def changed_function(method: object) -> str | None:
    """Name ``method``, or a function that is skipped along with it, if that has changed."""
    name = name_of(method)
    if name not in FINGERPRINTS:
        return name
    for skipped, expected in FINGERPRINTS[name].items():
        function = method if skipped == name else find(skipped)
        if (BY_PLACE.get(place_of(function)) or fingerprint(function)) != expected:
            return skipped
    return None


def name_of(function: object) -> str:
    """Return a function's name as ``module:Class.method``."""
    function = _undecorated(function)
    return f"{function.__module__}:{getattr(function, '__qualname__', function)}"


def find(name: str) -> object:
    """Return what goes by a name like ``module:Class.method`` now, or None."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
    return getattr(found, "fget", found)  # a property stands for its getter


def code_of(function: object) -> CodeType | None:
    """Return the code of a library's function, beneath its decorators."""
    return getattr(_undecorated(function), "__code__", None) if is_library_code(function) else None


def _undecorated(function: object) -> object:
    """Some of TorchRL's decorators set no ``__wrapped__``, and only enclose their function."""
    function = inspect.unwrap(function) if callable(function) else function
    if "<locals>" not in getattr(function, "__qualname__", ""):
        return function
    enclosed = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return _undecorated(enclosed[0]) if len(enclosed) == 1 else function


def place_of(function: object) -> str:
    """Return a digest of the file that a library's function is in, and its line there."""
    code = code_of(function)
    return f"{_file_digest(code.co_filename)}:{code.co_firstlineno}" if code else ""


@cache
def _file_digest(path: str) -> str:
    return hashlib.sha256("".join(linecache.getlines(path)).encode()).hexdigest()[:16]


def fingerprint(function: object) -> str | None:
    """Return a digest of a library's function, or None if its source cannot be read.

    It is the same on every Python, and ignores layout, comments, docstrings and annotations.
    """
    code = code_of(function)
    # Unlike inspect.getsource, this does not search all loaded modules for the file.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :] if code else []
    return _digest("".join(inspect.getblock(lines))) if lines else None


def _digest(source: str) -> str:
    # A method is indented, and dedenting it would also change its strings.
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:16]


def _words(node: object) -> Iterator[str]:
    """Spell out a syntax tree. ``ast.dump`` and ``ast.unparse`` differ from Python to Python."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass  # a docstring
        case ast.AST():
            yield f"{type(node).__name__}("
            for field, value in ast.iter_fields(node):
                if field not in _IGNORED_FIELDS:
                    yield from (field, *_words(value))
            yield ")"
        case list():
            for member in node:
                yield from _words(member)
        case _:
            yield ascii(node)
