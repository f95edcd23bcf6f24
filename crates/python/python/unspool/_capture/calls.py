"""Every call in rewritten code comes here, where what runs for it is chosen."""

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import rnn

from . import arithmetic, control, heap, lists, overloads, prelude, rewrite, sizes, torch_functions, uncertain_keys
from .graph import graph, setting
from .lowering import recurrent
from .origin import Refusal, is_library, is_library_class
from .overloads import holds_unknowns
from .proxies import Integers, Maybe, has_segment, unwrapped

# `operators` fills this. It is a module, so that the search for places does not enter it.
OPERATORS = types.ModuleType(rewrite.OPERATORS)

_TENSOR_CLASSES = {
    torch.Tensor: torch.float32,
    torch.FloatTensor: torch.float32,
    torch.DoubleTensor: torch.float64,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
    torch.BoolTensor: torch.bool,
    torch.ByteTensor: torch.uint8,
}


def _legacy_tensor(dtype: torch.dtype, *arguments: Any) -> Any:
    if len(arguments) == 1 and not isinstance(arguments[0], (int, torch.SymInt, torch.Size)):
        return torch.tensor(arguments[0], dtype=dtype)
    return torch.zeros(*arguments or [0], dtype=dtype)


def _recurrent_forward(original: Callable[..., Any], module: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    return (recurrent.packed_layers if isinstance(input, rnn.PackedSequence) else original)(module, input, hx)


def _zeros_for_none(function: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives a recurrent layer or a cell the content of a state that is `None` on some paths, with no branch.

    On those paths the content is zeros, which is what `None` means to them. A loop whose state starts as `None` then
    has no first trip that is unlike the others, and so it can be streamed.
    """
    if not isinstance(function, types.FunctionType) or function not in _TAKE_NONE_AS_ZEROS:
        return arguments, keywords

    def state(thing: Any) -> Any:
        if not _is_sometimes_none(thing):
            return thing
        parts = thing.content if isinstance(thing.content, tuple | list) else [thing.content]
        is_steady = all(torch.is_tensor(part) and sizes.are_of_inputs(part.shape) for part in parts)
        return thing.content if is_steady else thing

    # The module and the input come before the state.
    positional = [*arguments[:2], *map(state, arguments[2:])]
    return positional, {name: state(one) if name == "hx" else one for name, one in keywords.items()}


def _stable_order(keys: list[Any], reverse: bool) -> Any:
    # With a count that seems unknown, each of the two loops is traced once.
    count = sizes.content(graph().node("Identity", [sizes.scalar(lists.length(keys))], torch.int64), least=0)
    return call(prelude.stable_order, [[lists.stored(keys)], count, reverse])


# The functions and methods that see all of a dict's keys.
_LISTINGS = "keys", "values", "items", "len", "list", "sorted", "iter"
# These are rewritten, although they are not the user's.
_REWRITTEN_MODULES = prelude.__name__, rnn.__name__
_REWRITTEN_IF_NEEDED = "torch.nn.modules.", "torch.distributions.", "einops."
_TAKE_NONE_AS_ZEROS = {kind.forward for kind in (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)}
# A function may call itself from this many branches deep. Only the run can tell where such a recursion ends.
MOST_RECURSIONS = 4
# Each rewritten function that is running, with the number of branches and loops that were open when it began.
_running: ContextVar[tuple[tuple[types.CodeType, int], ...]] = ContextVar("running", default=())

STAND_INS: dict[Any, Callable[..., Any]] = {
    **torch_functions.STAND_INS,
    **overloads.FUNCTIONS,
    **arithmetic.FUNCTIONS,
    **{kind: functools.partial(_legacy_tensor, dtype) for kind, dtype in _TENSOR_CLASSES.items()},
    **{kind.forward: functools.partial(_recurrent_forward, kind.forward) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    rnn.pack_padded_sequence: recurrent.pack_padded_sequence,
    rnn.pad_packed_sequence: recurrent.pad_packed_sequence,
    sorted: functools.partial(overloads.sorted_by, _stable_order),
    min: functools.partial(overloads.extreme, lambda item, best: call(prelude.is_less, [item, best]), min),
    max: functools.partial(overloads.extreme, lambda item, best: call(prelude.is_less, [best, item]), max),
    torch.autograd.Variable: lambda data, **_: data,
    torch.utils.checkpoint.checkpoint: lambda function, *arguments, use_reentrant=None, **options: call(
        function, arguments, options
    ),
}


def _stand_in(function: Any) -> Callable[..., Any] | None:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if type(owner) is list and name == "sort":
        return lambda **options: operator.setitem(owner, slice(None), call(sorted, [owner], options))
    if type(owner) is list and name in overloads.LIST_METHODS:
        return functools.partial(overloads.LIST_METHODS[name], owner)
    if uncertain_keys.has_uncertain_keys(owner) and name in uncertain_keys.METHODS:
        return functools.partial(uncertain_keys.METHODS[name], owner)
    if isinstance(owner, torch.Tensor) and name == "new":
        return functools.partial(_legacy_tensor, owner.dtype)
    if isinstance(owner, torch.Tensor) and name in torch_functions.METHODS:
        return functools.partial(torch_functions.METHODS[name], owner)
    return STAND_INS.get(function) if isinstance(function, Hashable) else None


def users_method(thing: Any, name: str, kind: type = types.FunctionType) -> types.FunctionType | None:
    """A special method or a property's getter, which Python would call without coming here, if the user wrote it."""
    member = getattr(type(thing), name, None)
    function = getattr(member, "fget", member) if isinstance(member, kind) else None
    if not isinstance(function, types.FunctionType) or is_library(function.__globals__, function.__code__.co_filename):
        return None
    # Those that a dataclass generates have no source.
    return None if function.__code__.co_filename == "<string>" else function


def _is_plain_class(function: Any) -> bool:
    makes_objects = getattr(function, "__new__", None) is object.__new__
    return type(function) is type and makes_objects and not issubclass(function, nn.Module)


def _from_prelude(function: Any, arguments: Any) -> Callable[..., Any] | None:
    """The same function in plain Python, if there is one and these arguments need it."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if type(owner) in (list, tuple) and name in prelude.SEARCHES and len(arguments) == 1:
        return functools.partial(prelude.SEARCHES[name], owner) if holds_unknowns([owner, arguments]) else None
    if not isinstance(function, Hashable) or function not in prelude.FUNCTIONS:
        return None
    # A generator expression has become such an iterator. Any other may be endless.
    is_generated = any(type(argument) is type(iter([])) for argument in arguments)
    return prelude.FUNCTIONS[function] if is_generated or holds_unknowns(arguments) else None


def call(function: Any, arguments: Any = (), keywords: dict[str, Any] | None = None, *_: Any) -> Any:
    """Calls anything in the way that a capture needs."""
    keywords = keywords or {}
    if has_segment(arguments) and function is itertools.chain:
        return call(itertools.chain.from_iterable, [list(arguments)])
    if has_segment(arguments) and function is not zip:
        raise Refusal("a list whose length only the run knows cannot be spread into arguments")
    if isinstance(function, torch.jit.ScriptFunction):
        # The Python function that it was compiled from.
        function = getattr(function, "_torchdynamo_inline", function)
    function = _from_prelude(function, arguments) or function
    arguments, keywords = _zeros_for_none(function, arguments, keywords)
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
    if own := users_method(function, "__call__"):
        return call(own, (function, *arguments), keywords)
    if function is len and (own := users_method(arguments[0], "__len__")):
        return call(own, arguments)
    if _is_plain_class(function):
        thing: object = object.__new__(function)
        if own := users_method(thing, "__init__"):
            call(own, (thing, *arguments), keywords)
            return thing
    return _call_opaque(function, arguments, keywords)


def _call_opaque(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Calls what has no Python to rewrite, or its stand-in."""
    if function is rnn.pack_padded_sequence:
        arguments, keywords = _mapped(lambda one: one.tensor if isinstance(one, Integers) else one, arguments, keywords)
    if not _takes_proxies(function):
        if _may_hold_none(arguments, keywords):
            return _call_with_and_without(function, arguments, keywords)
        arguments, keywords = _mapped(unwrapped, arguments, keywords)
    if function is map or function is functools.reduce:
        arguments = (functools.partial(_called, arguments[0]), *arguments[1:])
    if getattr(function, "__name__", "") in _LISTINGS:
        for one in filter(uncertain_keys.has_uncertain_keys, (getattr(function, "__self__", None), *arguments)):
            uncertain_keys.require_all(one)
    if stand_in := _stand_in(function):
        return stand_in(*arguments, **keywords)
    if any(map(has_segment, arguments)) and not _only_holds(function):
        raise Refusal(f"`{getattr(function, '__name__', function)}` cannot take a list whose length only the run knows")
    return _call_with_plain_flags(function, arguments, keywords)


def _mapped(change: Callable[[Any], Any], arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple(map(change, arguments)), {name: change(one) for name, one in keywords.items()}


def _takes_proxies(function: Any) -> bool:
    """Whether it only puts its arguments into a container, which may hold what is `None` on some paths."""
    if isinstance(function, type):
        return function not in (int, float, range, zip, enumerate, reversed)
    return function in (setattr, getattr) or isinstance(getattr(function, "__self__", None), list | dict)


def _call_with_plain_flags(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Branches on a keyword such as `is_causal=length > 1`, where PyTorch wants a real `bool`."""
    try:
        return function(*arguments, **keywords)
    except TypeError:
        flag = next((name for name, one in keywords.items() if isinstance(one, torch.SymBool)), None)
        if flag is None:
            raise
    yes, no = (functools.partial(call, function, arguments, keywords | {flag: side}) for side in (True, False))
    return control.branch(keywords[flag], yes, no)


def _is_sometimes_none(thing: Any) -> bool:
    return isinstance(thing, Maybe) and thing.absent is None


def _may_hold_none(arguments: Any, keywords: dict[str, Any]) -> bool:
    return any(map(_is_sometimes_none, (*arguments, *keywords.values())))


def _call_with_and_without(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Branches on an argument that is `None` on some paths, such as the state of a layer that has not run yet."""
    maybe = next(filter(_is_sometimes_none, (*arguments, *keywords.values())))

    def call_with(content: Any) -> Any:
        return call(function, *_mapped(lambda one: content if one is maybe else one, arguments, keywords))

    def call_without() -> Any:
        try:
            return call_with(None)
        except (TypeError, AttributeError, ValueError, RuntimeError) as cause:
            raise control.raising(TypeError("a variable is used that is None")) from cause

    return control.branch(maybe.is_present, lambda: call_with(maybe.content), call_without)


def _only_holds(function: Any) -> bool:
    """Whether a built-in function or a class can be trusted not to look into the lists that it is given."""
    if isinstance(function, type):
        return function is type or issubclass(function, tuple) or not is_library_class(function)
    return isinstance(getattr(function, "__self__", None), list | dict) or function in (print, setattr)


def _called(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return call(function, arguments, keywords)


def _call_chosen(choice: overloads.Choice, first: int, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A chain of branches over the options from `first` on."""
    count = len(choice.options)
    if first == 0:
        lists.require_in_range(choice.index, count)
    if first == count - 1:
        return call(choice.options[first], arguments, keywords)
    return control.branch(
        choice.index % count == first,
        lambda: call(choice.options[first], arguments, keywords),
        lambda: _call_chosen(choice, first + 1, arguments, keywords),
    )


def _is_rewritten_anyway(function: types.FunctionType) -> bool:
    return function.__module__ in _REWRITTEN_MODULES and "." not in function.__qualname__


def _counting_recursions(function: types.FunctionType) -> contextlib.AbstractContextManager[None]:
    running = (*_running.get(), (function.__code__, len(graph().open)))
    if len({depth for code, depth in running if code is function.__code__}) > MOST_RECURSIONS + 1:
        raise Refusal(f"only the run knows how often `{function.__name__}` calls itself; write it as a loop")
    return setting(_running, running)


def _call_python(function: types.FunctionType, arguments: Any, keywords: dict[str, Any]) -> Any:
    # One that is defined inside a rewritten function has been rewritten with it.
    if rewrite.OPERATORS in function.__code__.co_freevars:
        with _counting_recursions(function):
            return function(*arguments, **keywords)
    if is_library(function.__globals__, function.__code__.co_filename) and not _is_rewritten_anyway(function):
        # `@torch.no_grad()` and its like mean nothing here.
        if function.__code__.co_name == "decorate_context":
            return call(vars(function)["__wrapped__"], arguments, keywords)
        if _may_hold_none(arguments, keywords):
            return _call_with_and_without(function, arguments, keywords)
        return _call_library(function, *_mapped(unwrapped, arguments, keywords))
    outcome = rewrite.rewritten(function, OPERATORS)
    if not isinstance(outcome, Exception):
        with _counting_recursions(function):
            return outcome(*arguments, **keywords)
    excuse = f"`{function.__qualname__}` runs as plain Python: {outcome}"
    if any(map(has_segment, (*arguments, *keywords.values()))):
        raise Refusal(f"a list whose length only the run knows cannot be passed, because {excuse}")
    try:
        return function(*arguments, **keywords)
    except sizes.Undecided as refusal:
        refusal.args = (f"{refusal}, and {excuse}",)
        raise


def _call_library(function: types.FunctionType, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Rewriting takes time, so PyTorch's own Python is rewritten only once it has asked for what only the run knows."""
    given = (*arguments, *keywords.values())
    if any(map(has_segment, given)):
        failure = Refusal(f"`{function.__qualname__}` cannot take a list whose length only the run knows")
    else:
        start = heap.around(*filter(torch.is_tensor, given))
        try:
            return function(*arguments, **keywords)
        except sizes.Undecided as cause:
            failure = cause
        start.restore()
    if function.__module__.startswith(_REWRITTEN_IF_NEEDED):
        outcome = rewrite.rewritten(function, OPERATORS)
        if not isinstance(outcome, Exception):
            return outcome(*arguments, **keywords)
    raise failure


@contextlib.contextmanager
def rewriting(module: nn.Module) -> Iterator[None]:
    """Has a module and all in it run their rewritten `forward`, also when a library calls them."""
    own = {one: vars(one).get("forward") for one in module.modules()}
    for one in own:
        vars(one)["forward"] = functools.partial(_called, one.forward)
    try:
        yield
    finally:
        for one, forward in own.items():
            del vars(one)["forward"]
            if forward:
                vars(one)["forward"] = forward
