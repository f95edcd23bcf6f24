"""Rewrites of Python's syntax that malt does not have. `ag__` is what converted code calls its operators."""

import ast
import itertools
import re
from typing import Any

from malt.pyct import anno, templates

_numbers = itertools.count()
_ORDERINGS = {ast.Lt: "__lt__", ast.LtE: "__le__", ast.Gt: "__gt__", ast.GtE: "__ge__"}
_GUARD = re.compile(r"ag__\.not_\((continue_|do_return)_?\d*\)")


def _expression(template: str, like: ast.AST, **parts: Any) -> Any:
    return _located(templates.replace_as_expression(template, **parts), like)


def _located(node: Any, like: ast.AST) -> Any:
    anno.copyanno(like, node, anno.Basic.ORIGIN)
    return node


def _statements(template: str, like: ast.AST, **parts: Any) -> list[ast.stmt]:
    return [_located(node, like) for node in templates.replace(template, **parts)]


def _own_breaks(node: ast.AST) -> list[tuple[list[ast.stmt], ast.Break]]:
    """Each `break` that ends the loop with this body, and the block that it stands in."""
    # In an inner loop, only a `break` in its `else` ends the outer one.
    is_inner_loop = isinstance(node, ast.For | ast.While)
    names = ["orelse"] if is_inner_loop else ["body", "orelse", "finalbody", "handlers"]
    blocks = [getattr(node, name, []) for name in names]
    found = [(block, one) for block in blocks for one in block if isinstance(one, ast.Break)]
    return found + [pair for block in blocks for one in block for pair in _own_breaks(one)]


def _always_leaves(block: list[ast.stmt]) -> bool:
    match block[-1] if block else None:
        case ast.Return() | ast.Raise():
            return True
        case ast.If(body=body, orelse=orelse):
            return _always_leaves(body) and _always_leaves(orelse)
        case ast.With(body=body) | ast.Try(body=body):
            return _always_leaves(body)
        case ast.While(test=ast.Constant(value=value), body=body):
            return bool(value) and not _own_breaks(ast.Module(body, []))
    return False


def _test_of(pattern: ast.pattern, subject: str, like: ast.AST) -> Any:
    match pattern:
        case ast.MatchValue(value):
            return _expression("subject == value", like, subject=subject, value=value)
        case ast.MatchSingleton(None):
            return _expression("subject is None", like, subject=subject)
        case ast.MatchOr(patterns):
            return ast.BoolOp(ast.Or(), [_test_of(one, subject, like) for one in patterns])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
    raise SyntaxError("`match` is supported only with constants and `_` as patterns")


class Before(ast.NodeTransformer):
    """Reduces statements to those that malt converts."""

    def __init__(self, owner: str) -> None:
        """`owner` is the name of the class that the function is written in, if any."""
        self.owner = owner.lstrip("_")
        # The first parameter of each enclosing function, for `super()`.
        self.receivers: list[str] = []

    def _mangled(self, name: str) -> str:
        is_private = self.owner and name.startswith("__") and not name.endswith("__")
        return f"_{self.owner}{name}" if is_private else name

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        node.attr = self._mangled(node.attr)
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        self.receivers.append(next((one.arg for one in node.args.posonlyargs + node.args.args), ""))
        self.generic_visit(node)
        self.receivers.pop()
        node.returns = None
        # So that a result is only ever missing on a path that has not returned yet.
        node.body += [] if _always_leaves(node.body) else _statements("return None", node)
        return node

    def visit_arg(self, node: ast.arg) -> Any:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return _statements("pass", node)
        return _statements("target = value", node, target=self.visit(node.target), value=self.visit(node.value))

    def visit_Assert(self, node: ast.Assert) -> Any:
        template = "if not test:\n  raise ag__.raising(AssertionError(message))"
        message = node.msg or ast.Constant(ast.unparse(node.test))
        return _statements(template, node, test=self.visit(node.test), message=self.visit(message))

    def visit_Expr(self, node: ast.Expr) -> Any:
        self.generic_visit(node)
        match node.value:
            # What a branch chooses is a copy, so `(done if ended else live).append(x)` must be two calls.
            case ast.Call(ast.Attribute(ast.IfExp(test, yes, no), method), arguments, keywords):
                calls = [ast.Call(ast.Attribute(one, method, ast.Load()), arguments, keywords) for one in (yes, no)]
                first, second = (_located(ast.Expr(call), node) for call in calls)
                return _statements("if test:\n  first\nelse:\n  second", node, test=test, first=first, second=second)
            # A branch or a loop cannot change a tensor's shape, but it can assign the variable.
            case ast.Call(ast.Attribute(ast.Name(name), "squeeze_" | "unsqueeze_" | "transpose_" | "t_")):
                return _statements("name = value", node, name=name, value=node.value)
        return node

    def visit_Raise(self, node: ast.Raise) -> Any:
        node.exc = node.exc and _expression("ag__.raising(exception)", node, exception=self.visit(node.exc))
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if ast.unparse(node.func) == "super" and not node.args:
            return _expression("super(__class__, receiver)", node, receiver=self.receivers[0])
        return node

    def visit_While(self, node: ast.While) -> Any:
        if node.orelse:
            return self.visit_For(node)
        # malt moves the test into a function of its own, where `:=` would bind a local.
        if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node.test)):
            node.body[:0] = _statements("if not test:\n  break", node, test=node.test)
            node.test = ast.Constant(True)
        return self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        """A loop's `else` becomes an `if` after it, on a flag that each `break` clears."""
        if not node.orelse:
            return self.generic_visit(node)
        flag = f"ran_out_{next(_numbers)}"
        for block, statement in _own_breaks(ast.Module(node.body, [])):
            position = block.index(statement)
            block[position:position] = _statements("flag = False", node, flag=flag)
        (otherwise,) = _statements("if flag:\n  rest", node, flag=flag, rest=node.orelse)
        node.orelse = []
        return [*_statements("flag = True", node, flag=flag), self.visit(node), self.visit(otherwise)]

    def visit_BoolOp(self, node: ast.BoolOp | ast.IfExp) -> Any:
        if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
            raise SyntaxError("`:=` within `and`, `or` or a conditional expression is not supported")
        return self.generic_visit(node)

    visit_IfExp = visit_BoolOp

    def visit_Match(self, node: ast.Match) -> Any:
        """It becomes a chain of `if`s."""
        subject = f"subject_{next(_numbers)}"
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            test = _test_of(case.pattern, subject, node)
            test = _expression("test and guard", node, test=test, guard=case.guard) if case.guard else test
            rest = [_located(ast.If(test, case.body, rest), node)]
        block = ast.Module([*_statements("subject = value", node, subject=subject, value=node.subject), *rest], [])
        self.generic_visit(block)
        return block.body


class After(ast.NodeTransformer):
    """Makes calls of the expressions that malt leaves alone."""

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _call("ag__.target", node.value)
            return node
        return _call("ag__.get_item", node.value, ast.Subscript(_name("ag__.key"), node.slice, ast.Load()))

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        # malt puts what follows a `break`, `continue` or `return` under a test of a flag.
        if ast.unparse(node.func) == "ag__.if_stmt" and _GUARD.fullmatch(ast.unparse(node.args[0])):
            node.func = _name("ag__.unless_left")
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        is_operator = isinstance(node.value, ast.Name) and node.value.id == "ag__"
        if is_operator or not isinstance(node.ctx, ast.Load):
            return node
        return _call("ag__.attribute", node.value, ast.Constant(node.attr))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow | ast.LShift):
            return _call("ag__.power" if isinstance(node.op, ast.Pow) else "ag__.shifted_left", node.left, node.right)
        is_repeated = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List | ast.Tuple)
        return _call("ag__.repeated", node.left, node.right) if is_repeated else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        left, op, right = node.left, node.ops[0], node.comparators[0]
        if isinstance(op, ast.Is | ast.IsNot) and isinstance(right, ast.Constant) and right.value is None:
            call = _call("ag__.is_none", left)
        elif isinstance(op, ast.In | ast.NotIn):
            call = _call("ag__.contains", left, right)
        elif type(op) in _ORDERINGS and len(node.ops) == 1:
            call = _call("ag__.compare", ast.Constant(_ORDERINGS[type(op)]), left, right)
        else:
            return node
        return _call("ag__.not_", call) if isinstance(op, ast.IsNot | ast.NotIn) else call

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        """It becomes nested loops and branches around a call that adds one item."""
        self.generic_visit(node)
        body = _call("add__", node.elt)
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = _call("ag__.if_exp", condition, _lambda(body), _lambda(ast.Constant(None)))
            # A comprehension of one trip is the only expression that can unpack into names.
            once = ast.comprehension(clause.target, ast.Tuple([_name("item__")], ast.Load()), [], 0)
            body = _call("ag__.for_each", clause.iter, _lambda(ast.ListComp(body, [once]), "item__"))
        return _call("ag__.collect", _lambda(body, "add__"))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return _call("ag__.generate", self.visit_ListComp(node))


def _name(dotted: str) -> ast.expr:
    return ast.parse(dotted, mode="eval").body


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_name(function), list(arguments), [])


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, []), body)
