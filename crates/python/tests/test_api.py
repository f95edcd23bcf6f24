"""The public names and signatures, which later releases keep. `api.txt` may gain lines, and no line may change."""

import dataclasses
import enum
import inspect
import pkgutil
from pathlib import Path

import unspool
import unspool.backend
import unspool.dask
import unspool.onnxruntime
from unspool._model import ExportOptions

MODULES = unspool, unspool.backend, unspool.dask, unspool.onnxruntime
# The package makes these, and users do not.
NOT_CONSTRUCTED = {"Model", "Port", "Stream", "ModelMetadata", "NodeArg"}


def signature(function):
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    yield name if kind.__name__ in NOT_CONSTRUCTED else name + signature(kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*vars(kind), *fields, *inspect.get_annotations(kind)}:
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def api_lines():
    for module in MODULES:
        for own in module.__all__:
            name, thing = f"{module.__name__}.{own}", getattr(module, own)
            if inspect.isclass(thing):
                yield from class_lines(name, thing)
            else:
                yield name + signature(thing) if callable(thing) else name
    yield from (f"unspool.Model.export({option}=)" for option in ExportOptions.__annotations__)


def test_the_names_and_signatures_are_those_that_were_released():
    assert sorted(api_lines()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_every_other_module_is_private():
    public = {module.name for module in pkgutil.iter_modules(unspool.__path__) if not module.name.startswith("_")}
    assert public == {"backend", "dask", "onnxruntime"}
