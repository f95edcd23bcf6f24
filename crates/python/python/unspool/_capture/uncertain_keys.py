"""Keys of a dict, and attributes of an object, that only some paths have set."""

from typing import Any, TypeGuard

from . import sizes
from .control import branch
from .proxies import is_sometimes_missing


def has_uncertain_keys(thing: Any) -> TypeGuard[dict[Any, Any]]:
    return isinstance(thing, dict) and any(map(is_sometimes_missing, thing.values()))


def require_all(entries: dict[Any, Any]) -> None:
    """Before the keys are listed or counted."""
    for key, entry in entries.items():
        if is_sometimes_missing(entry):
            sizes.require(entry.is_present, f"a dict is listed that lacks the key {key!r} on this path")


def _or_else(entry: Any, default: Any) -> Any:
    return branch(entry.is_present, lambda: entry.content, lambda: default) if is_sometimes_missing(entry) else entry


def get(entries: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return _or_else(entries.get(key, default), default)


def set_default(entries: dict[Any, Any], key: Any, default: Any = None) -> Any:
    entries[key] = get(entries, key, default)
    return entries[key]


def has_key(entries: dict[Any, Any], key: Any) -> Any:
    entry: Any = entries.get(key)
    return entry.is_present if is_sometimes_missing(entry) else key in entries


def has_attribute(thing: Any, name: str) -> Any:
    entry: Any = getattr(thing, name, None)
    return entry.is_present if is_sometimes_missing(entry) else hasattr(thing, name)


def get_attribute(thing: Any, name: str, *default: Any) -> Any:
    entry = getattr(thing, name, *default)
    return _or_else(entry, *default) if default else entry


METHODS: dict[str, Any] = {"get": get, "setdefault": set_default}
FUNCTIONS = {hasattr: has_attribute, getattr: get_attribute}
