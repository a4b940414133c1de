"""Which classes an annotation allows, even if it is postponed or names what is not imported."""

import ast
import builtins
import functools
import inspect
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ForwardRef, TypeVar, Union

Leaf = type | str
"""A class, or the last part of a name that cannot be looked up (as under `TYPE_CHECKING`)."""


def scope_of(function: Callable[..., Any], caller: Mapping[str, Any]) -> Mapping[str, Any]:
    """The names that the function's annotations may use. `caller` is where it is decorated."""
    inner: Any = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    if not inspect.isroutine(inner):
        inner = type(inner).__call__
    enclosing = {}
    if code := getattr(inner, "__code__", None):
        for name, cell in zip(code.co_freevars, inner.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                enclosing[name] = cell.cell_contents
    nested = "<locals>" in getattr(inner, "__qualname__", "")
    module = getattr(inner, "__globals__", {})
    return ChainMap(enclosing, dict(caller) if nested else {}, module, vars(builtins))


def leaves(annotation: Any, scope: Mapping[str, Any], depth: int = 8) -> Iterator[Leaf]:
    """The members of a union, without `Optional`, `Annotated`, aliases and type arguments."""
    if not depth:
        return
    origin = typing.get_origin(annotation)
    inner: tuple[Any, ...] = ()
    if isinstance(annotation, str):
        with suppress(SyntaxError):
            inner = (ast.parse(annotation.strip(), mode="eval").body,)
    elif isinstance(annotation, ast.expr):
        yield from _written(annotation, scope, depth)
    elif isinstance(annotation, ForwardRef):
        inner = (annotation.__forward_arg__,)
    elif isinstance(annotation, TypeVar):
        inner = annotation.__constraints__ or (annotation.__bound__,)
    elif origin in (Union, types.UnionType):
        inner = typing.get_args(annotation)
    elif origin is not None:
        inner = typing.get_args(annotation)[:1] if origin is Annotated else (origin,)
    elif isinstance(annotation, type):
        yield annotation
    elif type(annotation).__name__ in ("TypeAliasType", "NewType"):
        inner = (getattr(annotation, "__supertype__", None) or annotation.__value__,)
    for each in inner:
        yield from leaves(each, scope, depth - 1)


def _written(node: ast.expr, scope: Mapping[str, Any], depth: int) -> Iterator[Leaf]:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            yield from _written(left, scope, depth)
            yield from _written(right, scope, depth)
        case ast.Constant(str(text)):
            yield from leaves(text, scope, depth - 1)
        case ast.Subscript(value, arguments):
            members = arguments.elts if isinstance(arguments, ast.Tuple) else [arguments]
            forms = {"Optional": members, "Union": members, "Annotated": members[:1]}
            for member in forms.get(ast.unparse(value).rpartition(".")[2], [value]):
                yield from _written(member, scope, depth)
        case ast.Name() | ast.Attribute():
            first, *rest = path = ast.unparse(node).split(".")
            try:
                found = functools.reduce(getattr, rest, scope[first])
            except (KeyError, AttributeError):
                yield path[-1]
            else:
                yield from leaves(found, scope, depth - 1)


def lineage(leaf: Leaf) -> list[str]:
    """The names of a class and its bases. Names outlive a notebook cell that is run again."""
    return [leaf] if isinstance(leaf, str) else [base.__name__ for base in leaf.__mro__]
