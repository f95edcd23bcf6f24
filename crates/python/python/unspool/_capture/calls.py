"""What rewritten code calls: the operators that malt expects, and the choice of what runs for each callee."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from malt.core import converter
from torch import nn
from torch.nn.utils import rnn

from . import control, functions, overloads, rewrite, sizes, statements
from .control import Unlike
from .lowering import recurrent
from .origin import Refusal, is_library, is_library_class
from .standins import Maybe, NoReturnYet, Undefined, Unusable, has_run, unwrapped

_TENSOR_CLASSES = {torch.Tensor: torch.float32, torch.FloatTensor: torch.float32, torch.DoubleTensor: torch.float64}
_TENSOR_CLASSES |= {torch.LongTensor: torch.int64, torch.IntTensor: torch.int32, torch.BoolTensor: torch.bool}
_TENSOR_CLASSES |= {torch.ByteTensor: torch.uint8}


def _legacy_tensor(dtype: torch.dtype, *arguments: Any) -> Any:
    if len(arguments) == 1 and not isinstance(arguments[0], (int, torch.SymInt, torch.Size)):
        return torch.tensor(arguments[0], dtype=dtype)
    return torch.zeros(*arguments or [0], dtype=dtype)


def _recurrent_forward(original: Callable[..., Any], module: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    return (recurrent.packed_layers if isinstance(input, rnn.PackedSequence) else original)(module, input, hx)


def _pad_sequence(sequences: Any, batch_first: bool = False, padding_value: float = 0.0) -> Any:
    longest = call(max, [call(map, [len, sequences])])

    def padded(x: Any) -> Any:
        return nn.functional.pad(x, [0, 0] * (x.ndim - 1) + [0, longest - x.shape[0]], value=padding_value)

    return call(torch.stack, [call(list, [call(map, [padded, sequences])]), int(not batch_first)])




STAND_INS: dict[Any, Callable[..., Any]] = {
    **functions.STAND_INS,
    **overloads.FUNCTIONS,
    **{kind: functools.partial(_legacy_tensor, dtype) for kind, dtype in _TENSOR_CLASSES.items()},
    **{kind.forward: functools.partial(_recurrent_forward, kind.forward) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    rnn.pack_padded_sequence: recurrent.pack_padded_sequence,
    rnn.pad_packed_sequence: recurrent.pad_packed_sequence,
    rnn.pad_sequence: _pad_sequence,
    torch.autograd.Variable: lambda data, **_: data,
    torch.utils.checkpoint.checkpoint: lambda function, *arguments, use_reentrant=None, **options: call(
        function, arguments, options
    ),
}


def _stand_in(function: Any) -> Callable[..., Any] | None:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if type(owner) is list and name in overloads.LIST_METHODS and (has_run(owner) or name == "sort"):
        return functools.partial(overloads.LIST_METHODS[name], owner)
    if isinstance(owner, torch.Tensor) and name == "new":
        return functools.partial(_legacy_tensor, owner.dtype)
    if isinstance(owner, torch.Tensor) and name in functions.METHODS:
        return functools.partial(functions.METHODS[name], owner)
    return STAND_INS.get(function) if type(function).__hash__ else None


def call(function: Any, arguments: Any = (), keywords: dict[str, Any] | None = None, *_: Any) -> Any:
    """Calls anything in the way that a capture needs."""
    keywords = keywords or {}
    if has_run(arguments) and function is not zip:
        raise Refusal("a list whose length only the run knows cannot be spread into arguments")
    if isinstance(function, functools.partial):
        return call(function.func, (*function.args, *arguments), function.keywords | keywords)
    if isinstance(function, overloads.Choice):
        return _call_chosen(function, 0, arguments, keywords)
    if isinstance(function, nn.Module):
        # Its `forward` has been replaced by one that comes back here.
        with contextlib.nullcontext() if "forward" in vars(function) else rewriting(function):
            return function(*arguments, **keywords)
    if isinstance(function, types.MethodType) and not _stand_in(function):
        return call(function.__func__, (function.__self__, *arguments), keywords)
    if isinstance(function, types.FunctionType) and not _stand_in(function):
        return _call_python(function, arguments, keywords)
    own = getattr(type(function), "__call__", None)  # noqa: B004
    if isinstance(own, types.FunctionType) and not is_library(own.__globals__, own.__code__.co_filename):
        return call(own, (function, *arguments), keywords)
    # A container may hold what is None on some paths.
    is_container = isinstance(function, type) or isinstance(getattr(function, "__self__", None), list | dict)
    if not is_container or function in (int, float, range, zip, enumerate, reversed):
        arguments, keywords = unwrapped(tuple(arguments)), {name: unwrapped(one) for name, one in keywords.items()}
    if function is map or function is functools.reduce:
        arguments = (functools.partial(_called, arguments[0]), *arguments[1:])
    if stand_in := _stand_in(function):
        return stand_in(*arguments, **keywords)
    if any(map(has_run, arguments)) and not _only_holds(function):
        raise Refusal(f"`{getattr(function, '__name__', function)}` cannot take a list whose length only the run knows")
    return function(*arguments, **keywords)


def _only_holds(function: Any) -> bool:
    """Whether a built-in function or a class can be trusted not to look into the lists that it is given."""
    if isinstance(function, type):
        return function is type or issubclass(function, tuple) or not is_library_class(function)
    return isinstance(getattr(function, "__self__", None), list | dict) or function in (print, setattr)





def _called(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return call(function, arguments, keywords)


def _call_chosen(choice: overloads.Choice, first: int, arguments: Any, keywords: dict[str, Any]) -> Any:
    count = len(choice.options)
    if first == 0:
        sizes.require((-count <= choice.index) & (choice.index < count), "the index is out of range for the list")
    if first == count - 1:
        return call(choice.options[first], arguments, keywords)
    return control.branch(
        choice.index % count == first,
        lambda: call(choice.options[first], arguments, keywords),
        lambda: _call_chosen(choice, first + 1, arguments, keywords),
    )


def _call_python(function: types.FunctionType, arguments: Any, keywords: dict[str, Any]) -> Any:
    if rewrite.OPERATORS in function.__code__.co_freevars:
        return function(*arguments, **keywords)
    if is_library(function.__globals__, function.__code__.co_filename):
        # `@torch.no_grad()` and its like mean nothing here.
        if function.__code__.co_name == "decorate_context":
            return call(vars(function)["__wrapped__"], arguments, keywords)
        arguments, keywords = unwrapped(tuple(arguments)), {name: unwrapped(one) for name, one in keywords.items()}
        outcome: types.FunctionType | Exception = Exception("it belongs to a library")
    else:
        outcome = rewrite.rewritten(function, OPERATORS)
    if not isinstance(outcome, Exception):
        return outcome(*arguments, **keywords)
    excuse = f"`{function.__qualname__}` runs as plain Python: {outcome}"
    if any(map(has_run, (*arguments, *keywords.values()))):
        raise Refusal(f"a list whose length only the run knows cannot be passed, because {excuse}")
    try:
        return function(*arguments, **keywords)
    except sizes.Undecided as refusal:
        if not is_library(function.__globals__, function.__code__.co_filename):
            refusal.args = (f"{refusal}, and {excuse}",)
        raise


@contextlib.contextmanager
def rewriting(module: nn.Module) -> Any:
    """Has a module and all in it run their rewritten `forward`, also when a library calls them."""
    own = {one: vars(one).get("forward") for one in module.modules()}
    for one in own:
        vars(one)["forward"] = functools.partial(_called, one.forward)
    try:
        yield
    finally:
        for one, forward in own.items():
            del vars(one)["forward"]
            vars(one).update({"forward": forward} if forward else {})


def _load(variable: Any) -> Any:
    if isinstance(variable, Undefined):
        raise control.raising(UnboundLocalError(f"'{variable.name}' is used before it is assigned"))
    is_checked = isinstance(variable, Unusable) or isinstance(variable, Maybe) and variable.absent is not None
    return variable.unwrapped() if is_checked else variable


class _Scope(contextlib.nullcontext[Any]):
    def __init__(self, *_: Any) -> None:
        super().__init__(self)

    def ret(self, result: Any, _: Any) -> Any:
        return _load(result)


class _Key:
    """Gives what stands between brackets."""

    def __getitem__(self, key: Any) -> Any:
        return key


class _Target:
    """What `container[key] = ...` assigns to."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def __getitem__(self, key: Any) -> Any:
        return overloads.get_item(self.container, key)

    def __setitem__(self, key: Any, item: Any) -> None:
        overloads.set_item(self.container, key, item)

    def __delitem__(self, key: Any) -> None:
        if has_run(self.container):
            raise Refusal("`del` is not supported on a list whose length only the run knows")
        del self.container[key]


# A module, so that the search for places does not enter it.
OPERATORS = types.ModuleType(rewrite.OPERATORS)
vars(OPERATORS).update(
    if_stmt=lambda condition, yes, no, *_: control.branch(condition, yes, no),
    unless_left=lambda condition, yes, no, *_: control.branch(condition, yes, no, Unlike.FAILS_IF_USED),
    if_exp=lambda condition, yes, no, *_: control.branch(condition, yes, no),
    while_stmt=lambda test, body, *_: statements.while_true(test, body),
    for_stmt=lambda items, test, body, *_: statements.for_each(items, body, test),
    for_each=statements.for_each,
    and_=overloads.both,
    or_=overloads.either,
    not_=control.negation,
    eq=overloads.equal,
    not_eq=overloads.unequal,
    is_none=overloads.is_none,
    contains=overloads.contains,
    repeated=overloads.repeated,
    collect=overloads.collect,
    generate=overloads.generate,
    get_item=overloads.get_item,
    key=_Key(),
    target=_Target,
    raising=control.raising,
    converted_call=call,
    ld=_load,
    Undefined=Undefined,
    UndefinedReturnValue=NoReturnYet,
    FunctionScope=_Scope,
    with_function_scope=lambda body, *_: body(None),
    autograph_artifact=lambda function: function,
    ConversionOptions=converter.ConversionOptions,
    Feature=converter.Feature,
)
