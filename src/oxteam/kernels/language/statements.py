"""Translates statements.

An assignment only binds a name to a value. Variables that are written more than once arise where paths meet, so
a name may be an int here and a float there, and is widened only where it could be either.
"""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from oxteam.kernels.ir import Atom, Const, Exit, If, LabelledBlock, Statement, Var, constant
from oxteam.kernels.language import casts, functions, vectors
from oxteam.kernels.language.emitter import ONE, ZERO, Emitter
from oxteam.kernels.language.expressions import OPERATORS, Expressions
from oxteam.kernels.language.inputs import Inputs
from oxteam.kernels.language.values import (
    INPUT,
    ArrayView,
    Enumerated,
    Incompatible,
    Range,
    StaticObject,
    Value,
    Vector,
    atoms_of,
    in_words,
    named,
    sharing_of,
    zipped,
)

Names = dict[str, Value]
_RESULT = "return"  # a keyword, and so no user's name
_REFUSED: dict[type, str] = {
    ast.Try: "`try`",
    ast.With: "`with`",
    ast.Raise: "`raise` (it can `assert`)",
    ast.Match: "`match`",
    ast.Import: "`import` (move it outside)",
    ast.ImportFrom: "`import` (move it outside)",
    ast.Delete: "`del`",
    ast.FunctionDef: "a `def` inside it (move it outside)",
    ast.ClassDef: "a class",
    ast.Global: "`global`",
    ast.Nonlocal: "`nonlocal`",
}


@dataclass
class MergePoint:
    """Where control-flow paths merge. Each path is listed with its bindings and the body that it ends."""

    label: int
    paths: list[tuple[Names, list[Statement]]] = field(default_factory=list)


@dataclass(frozen=True)
class LoopHeader:
    """Emits a loop's test, and the code that a `for` runs before and after its body."""

    test: Callable[[], Atom]
    begin: Callable[[], None] = lambda: None
    advance: Callable[[], None] = lambda: None


class Frame(Expressions):
    def __init__(
        self, function: FunctionType, emit: Emitter, inputs: Inputs, debugging: bool, callers: tuple[Any, ...] = ()
    ) -> None:
        super().__init__(function, emit, inputs, debugging)
        self._callers = (*callers, function)
        self._returns = MergePoint(emit.number())
        self._loops: list[tuple[MergePoint, MergePoint]] = []  # where `break` and `continue` lead

    def run(self, arguments: Names) -> Value:
        for name, value in arguments.items():
            self._bind(name, named(value, len(self._callers), name))
        with self.emit.into([]) as body:
            if self._falls_through(self.source.body):
                self._returns.paths.append(({_RESULT: StaticObject(None)}, body))
        results = [names[_RESULT] for names, _ in self._returns.paths]
        if not self._close(self._returns, body):
            raise self.emit.unsupported(f"{self.function.__name__} never returns.")
        if isinstance(result := self.names[_RESULT], Incompatible):
            self.locate(self.source.node)
            kinds = " or ".join(dict.fromkeys(map(in_words, results)))
            raise self.emit.unsupported(f"{self.function.__name__} returns {kinds}. Every path must return the like.")
        if isinstance(result, Vector):  # this call's own names are gone
            return replace(result, sharing=frozenset(each for each in result.sharing if each[0] < len(self._callers)))
        return result

    def inline(self, function: Any, /, *args: Value, **keywords: Value) -> Value:
        if function in self._callers:
            raise self.emit.unsupported(f"{function.__name__} calls itself, which a kernel cannot. Write a loop.")
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            arguments = dict(signature.bind(*args, **keywords).arguments)
        except TypeError as error:
            raise self.emit.unsupported(f"The arguments do not fit {function.__name__}: {error}.") from None
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise self.emit.unsupported(f"{function.__name__} takes **{name}, which a kernel cannot.")
            if name not in arguments:
                default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
                arguments[name] = self._capture((function, name, "default"), name, lambda default=default: default)  # type: ignore[misc]
        location = self.emit.location
        result = Frame(function, self.emit, self.inputs, self.debugging, self._callers).run(arguments)
        self.emit.location = location
        return result

    def _falls_through(self, statements: Sequence[ast.stmt]) -> bool:
        """Translate them. False if no path reaches their end."""
        return all(self._statement(statement) for statement in statements)

    def _statement(self, node: ast.stmt) -> bool:
        self.locate(node)
        match node:
            case ast.Assign(targets, expression):
                value = named(self.value(expression), len(self._callers), f"{node.lineno}:{node.col_offset}")
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, expression):
                if expression is not None:
                    self._assign(target, self.value(expression))
            case ast.AugAssign(target, op, expression) if type(op) in OPERATORS:
                self._augment(target, OPERATORS[type(op)], self.value(target), self.value(expression))
            case ast.Expr(expression):
                self.value(expression)
            case ast.Assert(test, words):
                text = words.value if isinstance(words, ast.Constant) else "The assertion fails."
                self.emit.check(self.truth(test), "assertion", str(text).replace("{", "{{").replace("}", "}}"))
            case ast.Return(expression):
                result = StaticObject(None) if expression is None else self.value(expression)
                self._returns.paths.append(({_RESULT: result}, self.emit.body))
                return False
            case ast.Break() | ast.Continue():
                self._leave(self._loops[-1][isinstance(node, ast.Continue)])
                return False
            case ast.If():
                return self._if(node)
            case ast.While(test):
                return self._loop(node, LoopHeader(lambda: self.truth(test)))
            case ast.For():
                return self._for(node)
            case ast.Pass():
                pass
            case _:
                raise self.emit.unsupported(f"A kernel cannot have {_REFUSED.get(type(node), 'this statement')}.")
        return True

    def _bind(self, name: str, value: Value) -> None:
        self.names[name] = value
        if self.debugging and not name.startswith("_") and not functions.is_library_function(self.function):
            self.debug(f"{name} = {{}}", value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, named(value, len(self._callers), f"{target.lineno}:{target.col_offset}"))
        elif not isinstance(target, ast.Tuple | ast.List):
            self._change(target, value)
        else:
            wanted = len(target.elts)
            if isinstance(value, ArrayView):
                fits = self.emit.compare("eq", length := self.shape_of(value)[0], constant(wanted))
                self.emit.check(fits, "value", f"{{}} values cannot be unpacked into {wanted} names.", length)
                value = tuple(self.item(value, constant(at)) for at in range(wanted))
            elif isinstance(value, Vector):
                value = self.items_of(value)
            if not isinstance(value, tuple) or len(value) != wanted:
                raise self.emit.unsupported(f"This unpacks {in_words(value)} into {wanted}.")
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)

    def _augment(self, target: ast.expr, op: str, left: Value, right: Value) -> None:
        result = vectors.binary(op, self, left, right)
        if not vectors.is_array(left):
            return self._assign(target, result)
        if isinstance(left, Vector) and next(atoms_of(left)).type != next(atoms_of(result)).type == "float":
            raise self.emit.unsupported("This array holds whole numbers, so floats cannot be put into it in place.")
        return self._change(target, result)

    def _change(self, target: ast.expr, value: Value) -> None:
        """Write into a local array, in place."""
        indices: list[Value | slice] = []
        while isinstance(target, ast.Subscript):
            indices, target = [*(own := self.indices(target.slice)), *indices], target.value
            if len(indices) > len(own) and any(isinstance(index, slice) for index in own):
                raise self.emit.unsupported("To write into a slice, give all the indices in one pair of brackets.")
        vector = self.value(target)
        if not isinstance(vector, Vector) or not isinstance(target, ast.Name) or INPUT in vector.sharing:
            raise self.emit.unsupported(
                "A kernel cannot change an array or an object that it is given. It returns its own cell's value. "
                "It can change a small array of its own, such as np.zeros(3) or p[i].copy()."
            )
        others = [other for name, other in self.names.items() if name != target.id]
        if vector.sharing & sharing_of(tuple(others)) or min(vector.sharing)[0] < len(self._callers):
            raise self.emit.unsupported(
                f"{target.id} may be the same array as another variable, or a caller's, so a kernel cannot change "
                "it in "
                "place. Take a .copy(), or write `a = a + b` for `a += b`."
            )
        changed = vectors.with_item(self, vector, indices, value)
        assert isinstance(changed, Vector)
        self._bind(target.id, replace(changed, sharing=vector.sharing))

    def _leave(self, merge: MergePoint) -> None:
        merge.paths.append((dict(self.names), self.emit.body))

    def _merge_paths(self, merge: MergePoint, copy_new: bool) -> bool:
        """Merge the paths' bindings, with a new variable wherever they differ. False if there is no path.

        With `copy_new`, variables made since the label are copied too, so none is read after the merge. A loop's
        counter then stays uniform among the cells still in the loop, whenever the others left it.
        """

        def join(atoms: list[Atom]) -> Atom:
            first = atoms[0]
            is_new = isinstance(first, Var) and first.number > merge.label
            if all(repr(atom) == repr(first) for atom in atoms) and not (copy_new and is_new):
                return first
            return self.emit.merge([body for _, body in merge.paths], atoms)

        every = dict.fromkeys(name for names, _ in merge.paths for name in names)
        bodies = [body for _, body in merge.paths]
        self.names = {
            name: _joined(self.as_vectors([names.get(name) for names, _ in merge.paths], bodies), join)
            for name in every
        }
        return bool(merge.paths)

    def _close(self, merge: MergePoint, body: list[Statement], repeats: bool = False) -> bool:
        """Emit the block that ends at the merge point."""
        exits = [path for _, path in merge.paths if repeats or path is not body]
        is_reached = self._merge_paths(merge, copy_new=bool(exits))
        for path in exits:
            path.append(Exit(merge.label))
        self.emit.body += [LabelledBlock(merge.label, body, repeats)] if exits or repeats else body
        return is_reached

    def _if(self, node: ast.If) -> bool:
        if isinstance(condition := self.truth(node.test), Const):
            return self._falls_through(node.body if condition.value else node.orelse)
        before, after, branch = self.names, MergePoint(self.emit.number()), If(condition, [], [])
        for body, statements in (branch.then, node.body), (branch.otherwise, node.orelse):
            self.names = dict(before)
            with self.emit.into(body):
                if self._falls_through(statements):
                    self._leave(after)
        self.emit.body.append(branch)
        return self._merge_paths(after, copy_new=False)

    def _for(self, node: ast.For) -> bool:
        emit, items, counter = self.emit, self.value(node.iter), f"for {self.emit.number()}"
        first_count = None
        if isinstance(items, Enumerated):
            first_count, items = items.start, items.items
        if not isinstance(items, Range | tuple | ArrayView | Vector):
            raise emit.unsupported(f"A loop goes over a range, a tuple or an array, not {in_words(items)}.")
        if items == ():
            return self._falls_through(node.orelse)
        steps = items if isinstance(items, Range) else Range(ZERO, emit.scalar(functions.length(self, items)), ONE)
        rises = emit.compare("gt", steps.step, ZERO)
        self.names[counter] = (steps.start, first_count or ZERO)
        self.names[f"{counter} over"] = items if sharing_of(items) else ZERO  # so that the body cannot change it

        def counters() -> list[Atom]:
            return list(atoms_of(self.names[counter]))

        def test() -> Atom:
            return emit.select(rises, *(emit.compare(name, counters()[0], steps.stop) for name in ("lt", "gt")))

        def begin() -> None:
            at, ordinal = counters()
            at = emit.op("within", "int", at, steps.start, steps.stop)
            item = at if isinstance(items, Range) else self.item(items, at)
            self._assign(node.target, item if first_count is None else (ordinal, item))

        def advance() -> None:
            at, ordinal = counters()
            name = "offset" if steps.step in (ONE, constant(-1)) else "add"
            self.names[counter] = (emit.op(name, "int", at, steps.step), emit.op("add", "int", ordinal, ONE))

        is_left = self._loop(node, LoopHeader(test, begin, advance), counter)
        self.names.pop(counter, None)
        self.names.pop(f"{counter} over", None)
        return is_left

    def _loop(self, node: ast.For | ast.While, header: LoopHeader, *hidden: str) -> bool:
        """The body is translated again until the types at its end are those that it began with."""
        emit, before = self.emit, self.names
        changing = list(dict.fromkeys([*_stored_names(node), *hidden]))
        forms = {name: before[name] for name in changing if name in before}
        outer = [self._returns, *(merge for loop in self._loops for merge in loop)]
        known = [len(merge.paths) for merge in outer]
        while True:
            after, is_settled = MergePoint(emit.number()), True
            top = {name: zipped([form], lambda atoms: emit.variable_like(atoms[0])) for name, form in forms.items()}
            self.names = before | top
            with emit.into([]) as body:
                repeats = self._iteration(node, header, after)
                ends = self.names if repeats else top
                for name in [name for name in top if isinstance(top[name], Vector)]:
                    ends[name] = self.as_vectors([ends.get(name), top[name]], [body, body])[0]
            for name in [
                name for name in top if isinstance(top[name], ArrayView) and isinstance(ends.get(name), Vector)
            ]:
                before = before | {name: vectors.of(self, before[name])}
                top, is_settled = top | {name: before[name]}, False
            bound = [name for name in changing if name in top or name in ends]
            forms = {name: zipped([top.get(name), ends.get(name)], casts.joined) for name in bound}
            is_settled &= all(sharing_of(form) == sharing_of(top.get(name)) for name, form in forms.items())
            if is_settled and repr(forms) == repr({name: zipped([value], casts.joined) for name, value in top.items()}):
                break
            for merge, length in zip(outer, known, strict=True):
                del merge.paths[length:]
        self._carry(top, before)
        if repeats:
            with emit.into(body):
                self._carry(top, ends)
        return self._close(after, body, repeats=True)

    def _iteration(self, node: ast.For | ast.While, header: LoopHeader, after: MergePoint) -> bool:
        emit, top = self.emit, self.names
        self.locate(node)
        if (is_over := emit.negated(header.test())) != constant(False):
            self.names = dict(top)
            with emit.into([]) as ending:
                if self._falls_through(node.orelse):
                    self._leave(after)
            emit.body.append(If(is_over, ending, []))
        self.names = dict(top)
        self._loops.append((after, end := MergePoint(emit.number())))
        with emit.into([]) as body:
            self.locate(node)
            header.begin()
            if self._falls_through(node.body):
                self._leave(end)
        self._loops.pop()
        if not end.paths:
            emit.body.append(LabelledBlock(end.label, body))  # the list itself, to which its exit is yet to be added
            return False
        self._close(end, body)
        header.advance()
        return True

    def _carry(self, top: Names, names: Names) -> None:
        """Set the loop's variables, all at once, as one may be another's source."""
        pairs: list[list[Atom]] = []

        def note(atoms: list[Atom]) -> Atom:
            pairs.append(atoms)
            return atoms[0]

        for name, value in top.items():
            zipped([value, names.get(name)], note)
        held = [casts.typed(self.emit.op("copy", source.type, source), source.numpy) for _, source in pairs]
        for (target, _), source in zip(pairs, held, strict=True):
            assert isinstance(target, Var)
            self.emit.copy(target, source)


def _stored_names(node: ast.stmt) -> Iterator[str]:
    for target in ast.walk(node):
        if isinstance(target, ast.Name | ast.Subscript) and isinstance(target.ctx, ast.Store):
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                yield target.id


def _joined(values: list[Value | None], join: Callable[[list[Atom]], Atom]) -> Value:
    """Like `zipped`, but emits nothing if the values prove incompatible."""
    return Incompatible() if isinstance(zipped(values, casts.joined), Incompatible) else zipped(values, join)
