"""A function's syntax tree, and the names that it finds around it."""

import ast
import builtins
import inspect
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from oxteam.errors import UserError
from oxteam.kernels.ir import SourceLocation

_read: WeakKeyDictionary[FunctionType, "FunctionSource"] = WeakKeyDictionary()


@dataclass(frozen=True)
class FunctionSource:
    file: str
    lines: list[str]
    node: ast.FunctionDef | ast.Lambda
    body: list[ast.stmt]

    def location(self, node: ast.stmt | ast.expr) -> SourceLocation:
        return SourceLocation(self.file, node.lineno, self.lines[node.lineno - 1].strip())


def source_of(function: FunctionType) -> FunctionSource:
    if function not in _read:
        _read[function] = _find(function.__code__)
    return _read[function]


def look_up(function: FunctionType, name: str) -> Any:
    """As the function would, now. KeyError: there is no such name."""
    if name in function.__code__.co_freevars and function.__closure__:
        try:
            return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        except ValueError:
            raise KeyError(name) from None
    return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]


def _find(code: CodeType) -> FunctionSource:
    try:
        lines = inspect.findsource(code)[0]
        found = [node for node in _functions("".join(lines)) if _is(node, code)]
    except (OSError, SyntaxError):
        found = []
    if len(found) != 1:
        problem = "shares its line with another lambda" if found else "has no source that can be read"
        raise UserError(f"The function {code.co_name} {problem}. Define it with `def`, in a file or a notebook's cell.")
    node = found[0]
    body = node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node.body)]
    return FunctionSource(code.co_filename, lines, node, list(body))


@lru_cache(maxsize=32)
def _functions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _is(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return (code.co_name, code.co_firstlineno) == (node.name, first_line)
