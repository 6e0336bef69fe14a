"""Tell the libraries' code, whose behaviour is known, from a user's.

Only the name of the top-level package counts. So ``torch_utils`` is not torch, and a user's own
package is theirs wherever it is installed.
"""

import sys
import types
from collections.abc import Set

TORCHRL = frozenset({"torchrl", "torchrl_ext"})
# TorchRL has some methods in one version for each torch, and pyvers chooses between them.
TORCH = TORCHRL | {"torch", "tensordict", "pyvers"}
GYMNASIUM = frozenset({"gymnasium"})
PYTHON = sys.stdlib_module_names

# The methods that have been found to be a library's, by id, since they are asked about at every
# update. Holding them keeps their ids from being reused.
_LIBRARY_METHODS: dict[int, object] = {}


def package_of(module: object) -> str:
    """The top-level package of the module with this name: ``torch`` for ``torch.nn``."""
    # The type of Cython's functions has a descriptor for its __module__.
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library_code(code: object, packages: Set[str] = TORCH) -> bool:
    """Whether one of ``packages`` defines this class, function or method, or this object's class.

    A decorator's wrapper takes the ``__module__`` of what it wraps and keeps its own globals, so
    both have to be a library's.
    """
    if isinstance(code, type):
        return package_of(code.__module__) in packages
    code = getattr(code, "__func__", code)
    if isinstance(code, types.FunctionType):
        wrapper = code.__globals__.get("__name__")
    else:
        wrapper = type(code).__module__
    wrapped = getattr(code, "__module__", wrapper)
    return package_of(wrapper) in packages and package_of(wrapped) in packages


def derives_from(instance: object, package: str) -> bool:
    """Whether ``package`` defines the class of ``instance``, or a base of it.

    This needs no import of an optional package, and recognises classes that are made at run time.
    """
    return any(package_of(base.__module__) == package for base in type(instance).__mro__)


def is_stock_function(function: object) -> bool:
    """Whether this is a function or method of torch, TensorDict, TorchRL or this package."""
    return hasattr(function, "__name__") and is_library_code(function)


def overridden(owner: object, *names: str) -> str | None:
    """Name one of these methods that a subclass, an assignment or a patch has replaced.

    Args:
        owner: A library's object or class.
        names: Methods of it.

    Returns:
        The first such as ``"Class.method"``, or None if all are still a library's.
    """
    cls, assigned = (owner, ()) if isinstance(owner, type) else (type(owner), vars(owner))
    for name in names:
        method = getattr(cls, name, None)  # another release may lack it
        is_librarys = id(method) in _LIBRARY_METHODS or is_library_code(method)
        if name in assigned or not is_librarys:
            return f"{cls.__name__}.{name}"
        _LIBRARY_METHODS[id(method)] = method
    return None
