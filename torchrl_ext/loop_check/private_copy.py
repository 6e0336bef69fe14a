"""Copy a loss or a policy, with the variables that its code names, to experiment on.

``deepcopy`` shares functions, and so their closures and globals. A loss that is a plain function
would not be copied at all, and one that counts its calls in a global would count ours too.
"""

import copy
import functools
import types
from typing import Generic, TypeVar, cast

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchrl_ext.rules.objects import is_shared, is_user_function, objects_in, variables_of

Root = TypeVar("Root")
Value = TypeVar("Value")


class PrivateCopy(Generic[Root]):
    """A deep copy of ``root`` that can be run without a trace in the original.

    The user's functions are copied too, each with variables of its own. Environments, buffers,
    loggers and the like are shared, since they cannot be copied or are too large.

    Attributes:
        value: The copy of ``root``.
        copies: The copy of each object, by the ``id`` of the original. It is deepcopy's memo.
    """

    def __init__(self, root: Root) -> None:
        self.copies: dict[int, object] = {}
        originals = objects_in(root, object)
        self._copy_where_deepcopy_fails(originals)
        # A function may refer to itself, so it is made blank first, and filled once all exist.
        functions = list(filter(is_user_function, originals))
        self._functions = {id(function): _blank(function) for function in functions}
        self.value: Root = self._copied_function(self._deepcopy(root))
        for function in functions:
            variables = self._deepcopy(variables_of(function))
            self._replace_functions(variables)
            _fill(self._copied_function(function), variables)
        for original in originals:
            if (copied := self.copies.get(id(original), original)) is not original:
                self._replace_functions(copied)

    def _deepcopy(self, value: Value) -> Value:
        return copy.deepcopy(value, self.copies)

    def _copy_where_deepcopy_fails(self, originals: list[object]) -> None:
        """Put into the memo what ``deepcopy`` would refuse, or would get wrong."""
        tensordicts = []
        for value in originals:
            # A copy must never step the real optimizer.
            if is_shared(value) and not isinstance(value, Optimizer | LRScheduler):
                self.copies[id(value)] = value
            elif isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these
                self.copies[id(value)] = value.detach().clone()
            elif type(value) is nn.Parameter:  # its own deepcopy would part it from its views
                data = self._deepcopy(value.detach())
                self.copies[id(value)] = nn.Parameter(data, value.requires_grad)
            # By its type: isinstance would ask a closed environment for an attribute.
            elif issubclass(type(value), TensorDict | TensorDictParams):
                tensordicts.append(cast(TensorDictBase, value))
        # A TensorDict's own deepcopy would untie the weights that it shares.
        for tensordict in tensordicts:
            copied = tensordict.apply(self._deepcopy, filter_empty=False)
            if isinstance(tensordict, TensorDictParams):
                copied = TensorDictParams(copied, no_convert=True)
            self.copies[id(tensordict)] = copied

    def _copied_function(self, value: Value) -> Value:
        """The copy of a function of the user's. Anything else is returned as it is."""
        return cast("Value", self._functions.get(id(value), value))

    def _replace_functions(self, holder: object) -> None:
        """Have a copied object refer to the copies of its functions, and of its class's."""
        if isinstance(holder, functools.partial):  # whose attributes are read-only
            args = tuple(map(self._copied_function, holder.args))
            state = self._copied_function(holder.func), args, holder.keywords, vars(holder)
            holder.__setstate__(state)  # type: ignore[attr-defined]
            holder = holder.keywords
        if isinstance(holder, list):
            holder[:] = map(self._copied_function, holder)
            return
        members = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for name, value in list(members.items()):
            if id(value) in self._functions:
                members[name] = self._copied_function(value)
        # The class is shared, so the copy gets its methods as attributes.
        for name, method in vars(type(holder)).items():
            if id(method) in self._functions and not isinstance(holder, dict):
                members.setdefault(name, types.MethodType(self._copied_function(method), holder))


def _blank(function: types.FunctionType) -> types.FunctionType:
    """The same code, with a dictionary of globals of its own and an empty closure."""
    cells = tuple(types.CellType() for _ in function.__code__.co_freevars)
    blank = types.FunctionType(function.__code__, dict(function.__globals__), closure=cells)
    blank.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(blank, function, updated=())  # type: ignore[return-value]


def _fill(function: types.FunctionType, variables: dict[str, object]) -> None:
    """Give a blank function these values of its variables."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value in variables.items():
        if name in cells:
            cells[name].cell_contents = value
        elif name == "__defaults__":
            setattr(function, name, value)
        else:
            function.__globals__[name] = value
