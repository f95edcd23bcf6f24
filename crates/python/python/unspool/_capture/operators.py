"""What rewritten code finds under `ag__`: the operators that malt expects, and those that `desugar` adds."""

import contextlib
import operator
from typing import Any

from malt.core import converter

from . import arithmetic, control, overloads, statements
from .calls import OPERATORS, call, users_method
from .control import Unlike
from .origin import Refusal
from .proxies import NoReturnYet, Undefined, Unusable, has_segment, is_sometimes_missing

_MIRRORED = {"__lt__": "__gt__", "__le__": "__ge__", "__gt__": "__lt__", "__ge__": "__le__"}


def _attribute(thing: Any, name: str) -> Any:
    getter = users_method(thing, name, property)
    return call(getter, [thing]) if getter else getattr(thing, name)


def _get_item(container: Any, key: Any) -> Any:
    method = users_method(container, "__getitem__")
    return call(method, [container, key]) if method else overloads.get_item(container, key)


def _compare(name: str, a: Any, b: Any) -> Any:
    if method := users_method(a, name):
        return call(method, [a, b])
    if method := users_method(b, _MIRRORED[name]):
        return call(method, [b, a])
    return getattr(operator, name)(a, b)


def _load(variable: Any) -> Any:
    """Every read of a variable. One that is only sometimes `None` stays a proxy, since the code may test for that."""
    if isinstance(variable, Undefined):
        raise control.raising(UnboundLocalError(f"'{variable.name}' is used before it is assigned"))
    is_checked = isinstance(variable, Unusable) or is_sometimes_missing(variable)
    return variable.unwrapped() if is_checked else variable


class _Scope(contextlib.nullcontext[Any]):
    """malt puts one around each function's body, and passes the result through its `ret`."""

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
        if type(self.container) is list and not isinstance(key, slice):
            overloads.pop(self.container, key)
        elif has_segment(self.container):
            raise Refusal("a slice cannot be deleted from a list whose length only the run knows")
        else:
            del self.container[key]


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
    power=arithmetic.power,
    shifted_left=arithmetic.shifted_left,
    collect=overloads.collect,
    generate=overloads.generate,
    get_item=_get_item,
    attribute=_attribute,
    compare=_compare,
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
