"""Takes each ATen operator to a rule of `lowering`, through PyTorch's own decompositions where there is none."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from . import complexes, sampling, sizes
from .graph import EagerMode, graph, untraced
from .lowering import RULES
from .lowering.rules import broadcast
from .lowering.shapes import broadcast_tensors, expanded
from .origin import Refusal
from .tensor import Traced, as_type, copy_of, value_of, write

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# These broadcast their operands, but are not tagged as pointwise.
BROADCASTING = "cosine_similarity", "pairwise_distance", "mse_loss", "l1_loss", "smooth_l1_loss", "isclose", "kl_div"


def _name(op: Any) -> str:
    return op.overloadpacket.__name__


def _rule(op: Any) -> Callable[..., Any] | None:
    return RULES.get(f"{_name(op)}.{op._overloadname}") or RULES.get(_name(op))


def _without_writing(op: Any) -> Callable[..., Any]:
    """For `add_`, `add`."""
    name = _name(op)
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    if name in RULES or hasattr(torch.ops.aten, name):
        return RULES.get(name) or getattr(torch.ops.aten, name)
    raise Refusal(f"the operator {op} is not supported")


def _computed(op: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """An operator's real result, if it has only weights and constants to work on. Else `None`."""
    leaves, structure = pytree.tree_flatten((arguments, keywords))
    contents = [value_of(leaf).known if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    for leaf, content in zip(leaves, contents, strict=True):
        if isinstance(leaf, sizes.SYMBOLIC) or (content is None and leaf is not None):
            return None
    if op._schema.is_mutable or "empty" in _name(op):
        return None
    arguments, keywords = pytree.tree_unflatten(contents, structure)
    if "device" in keywords:
        keywords["device"] = "cpu"
    with untraced():
        return op(*arguments, **keywords)


class Lowering(EagerMode):
    """Needs inference mode, in which composite operators such as `lstm` and `linear` arrive whole."""

    def __init__(self, noise: sampling.Noise | None) -> None:
        super().__init__()
        self.noise = noise
        # The operators whose decompositions are running, from the outermost.
        self.decomposing: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Arguments = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if draw := sampling.rule_for(op, arguments, self.noise):
            with self:
                return draw(*arguments, **keywords)
        # Attention and recurrent layers are tagged too, for their dropout.
        if torch.Tag.nondeterministic_seeded in op.tags and not _rule(op) and "dropout" not in _name(op):
            raise Refusal(f"the random numbers of {op} are not supported")
        with self:
            if complexes.is_concerned(op, arguments, keywords):
                return complexes.lower(op, arguments, keywords)
            real = _computed(op, arguments, keywords)
            if real is None:
                return self._lower(op, arguments, keywords)
            return self._lower_known(op, arguments, keywords, real)

    def _lower_known(self, op: Any, arguments: Arguments, keywords: Keywords, real: Any) -> Any:
        """For an operator whose `real` result is known. Nodes are preferred, since they keep the weights' names."""
        try:
            result = self._lower(op, arguments, keywords)
        except (Refusal, RuntimeError):
            return pytree.tree_map_only(torch.Tensor, lambda x: Traced(graph().constant(x)), real)
        for own, content in zip(pytree.tree_leaves(result), pytree.tree_leaves(real), strict=False):
            if isinstance(own, Traced) and value_of(own).known is None:
                _remember(own, content)
        return result

    def _lower(self, op: Any, arguments: Arguments, keywords: Keywords) -> Any:
        targets = [one.name for one in op._schema.arguments if one.is_out]
        if targets:
            results = op.overloadpacket(*arguments, **{k: v for k, v in keywords.items() if k not in targets})
            written = tuple(map(_assign, map(keywords.get, targets), pytree.tree_leaves(results)))
            return written[0] if len(written) == 1 else written
        if op.namespace == "aten" and (rule := _rule(op)):
            result = rule(*arguments, **keywords)
            may_alias = any(one.alias_info for one in op._schema.returns) or "dropout" in _name(op)
            return result if may_alias else pytree.tree_map_only(torch.Tensor, copy_of, result)
        if op._schema.is_mutable and _name(op).endswith("_"):
            if torch.Tag.inplace_view in op.tags:
                if self.decomposing:
                    raise Refusal(f"the operator {self.decomposing[0]} is not supported")
                raise Refusal(f"{op} changes a tensor's shape in place; use the form without `_`")
            return _assign(arguments[0], _without_writing(op)(*arguments, **keywords))
        return self._decompose(op, arguments, keywords)

    def _decompose(self, op: Any, arguments: Arguments, keywords: Keywords) -> Any:
        # A primitive is defined by an ATen operator, which may be the one that it came from.
        decomposition = getattr(op, "impl_aten", None) or decomposition_table.get(op) or op.decompose
        if torch.Tag.pointwise in op.tags or _name(op) in BROADCASTING:
            arguments = _broadcast(arguments)
        result = NotImplemented
        # A decomposition may call its own operator once, with simpler arguments. More often is a circle.
        if self.decomposing.count(op) < 2:
            self.decomposing.append(op)
            try:
                result = decomposition(*arguments, **keywords)
            except (sizes.Undecided, RuntimeError) as cause:
                if len(self.decomposing) > 1:
                    raise
                raise sizes.Undecided(f"the operator {op} is not supported on these dynamic sizes: {cause}") from cause
            finally:
                self.decomposing.pop()
        if result is NotImplemented:
            raise Refusal(f"the operator {self.decomposing[0] if self.decomposing else op} is not supported")
        return result


def _broadcast(arguments: Arguments) -> Arguments:
    """PyTorch's own broadcasting must know which of two dynamic sizes is 1."""
    tensors = [one for one in arguments if isinstance(one, torch.Tensor) and one.ndim]
    if not tensors or all(size is not None for size in broadcast(*(x.shape for x in tensors))):
        return arguments
    alike = dict(zip(map(id, tensors), broadcast_tensors(tensors), strict=True))
    return tuple(alike.get(id(one), one) for one in arguments)


def _assign(target: Any, content: Any) -> Any:
    write(target, expanded(as_type(content, target.dtype), target.shape))
    return target


def _remember(tensor: Traced, content: torch.Tensor) -> None:
    """Notes what a tensor holds, so that operators on it can be computed too."""
    known = replace(value_of(tensor), known=content)
    if not tensor.path:
        tensor.store.value = known
    tensor.seen = tensor.store.value, known
