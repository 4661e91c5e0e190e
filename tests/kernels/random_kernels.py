"""Seeded kernels that use the whole subset, and CPython's own answer for each."""

import importlib.util
import itertools
import random
import re

import numpy as np

SIMULATIONS = 100_000  # the first seed of those that use the forms of simulations


class Writer:
    """Ints stay small. Floats steer nothing and stay near 1, so that rounding cannot change a path or grow."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shape = self.random.choice([(71,), (5, 37), (35, 3), (2, 5, 19), (9, 33)])
        self.names = itertools.count()
        self.cell = ["i", "j", "k"][: len(self.shape)]

    def pick(self, *choices):
        chosen = self.random.choice(choices)
        return chosen() if callable(chosen) else chosen

    def index(self, names, extent):
        """Mostly in range, and now and then not."""
        name, shift = self.pick(*names), self.pick(-2, -1, 0, 1, 3)
        if self.random.random() < 0.015:
            return f"{name} * 9"
        near = f"{self.pick(*self.cell)} + {shift}"
        return self.pick(
            near, near, f"({name} + {shift}) % {extent}", f"min(max({name} + {shift}, 0), {extent} - 1)", str(shift)
        )

    def whole(self, names, depth=2):
        if not depth:
            return self.pick(*names, *names, "n", str(self.random.randint(-9, 9)), "LIMIT")

        def x():
            return self.whole(names, depth - 1)

        return self.pick(
            x,
            lambda: f"({x()} {self.pick('+', '-', '&', '|', '^')} {x()})",
            lambda: f"({x()} * {x()} % 101)",
            lambda: f"({x()} {self.pick('//', '%')} {self.pick('3', '-4', '8', f'({x()} | 1)')})",
            lambda: f"({x()} {self.pick('<<', '>>')} ({x()} & 3))",
            lambda: f"{self.pick('min', 'max')}({x()}, {x()})",
            lambda: f"{self.pick('abs', '-')}({x()})",
            lambda: f"({x()} if {self.test(names, depth - 1)} else {x()})",
            lambda: f"({x()} {self.pick('and', 'or')} {x()})",
            lambda: f"counts[{self.index(names, 'len(counts)')}]",
            lambda: f"TABLE[{x()} % 3][{self.pick(0, 1)}]",
            lambda: f"levels[{self.index(names, 'levels.shape[0]')}][{self.index(names, 'levels.shape[1]')}]",
            lambda: f"helper({x()}, {x()})" if self.may_call else x(),
        )

    def real(self, names):
        return self.pick(
            lambda: f"grid[{self.index(names, 'grid.shape[0]')}, {self.index(names, 'grid.shape[1]')}]",
            lambda: f"({self.whole(names, 1)} % 7) / 8",
            "scale",
            "math.sqrt(abs(f))",
        )

    def test(self, names, depth=1):
        def compared():
            return f"{self.whole(names, depth)} {self.pick('<', '<=', '==', '!=', '>')} {self.whole(names, 0)}"

        return self.pick(
            compared,
            lambda: f"{self.pick(*names)} % {self.pick(2, 3, 5)} == 0",
            lambda: f"({compared()} {self.pick('and', 'or', 'and not')} {compared()})",
            lambda: f"1 < {self.pick(*names)} <= {self.whole(names, 0)}",
        )

    def body(self, names, depth, in_loop, result):
        lines = [
            line for _ in range(self.random.randint(1, 3)) for line in self.statement(names, depth, in_loop, result)
        ]
        return [f"    {line}" for line in lines]

    def statement(self, names, depth, in_loop, result):
        def inner(more=(), looping=in_loop):
            return self.body([*names, *more], depth - 1, looping, result)

        fresh, target = f"t{next(self.names)}", self.pick("x", "y")
        leave = self.pick(f"return {result}", *(["break", "continue"] * 2 * in_loop))
        simple = [
            lambda: [f"{target} = {self.whole(names)} % 97 - 20"],
            lambda: [f"{target} = {self.pick(*names)} + {self.pick(1, -1)}"],
            lambda: ["x, y = y, x"],
            lambda: [f"f = 0.5 * f {self.pick('+', '-')} 0.25 * {self.real(names)} + 1"],
            lambda: [f"if {self.test(names)}:", f"    {leave}"],
        ]
        steps = self.pick("{} % 4", "-1, {} % 3", "{} % 4, -1, -1", "0, {} % 7, 2", "n", "-1, 2")
        nested = [
            lambda: [f"if {self.test(names)}:", *inner()],
            lambda: [f"if {self.test(names)}:", *inner(), f"elif {self.test(names)}:", *inner(), "else:", *inner()],
            lambda: [f"if {self.test(names)}:", *inner(), f"    {leave}", "else:", *inner()],
            lambda: [f"for {fresh} in range({steps.format(self.whole(names, 1))}):", *inner([fresh], True)],
            lambda: [f"for {fresh} in (2, -1):", *inner([fresh], True), "else:", *inner()],
            lambda: [
                f"{fresh} = {self.whole(names, 1)} % 5",
                f"while {fresh} > 0:",
                f"    {fresh} -= 1",
                *inner([fresh], True),
                f"{target} += {fresh}",
            ],
        ]
        return self.pick(*simple, *(nested * 2 if depth else []))

    def module(self):
        self.may_call, cell = False, self.cell
        self.cell = ["1"]
        helper = self.body(["x", "y"], 1, False, "x + y")
        self.may_call, self.cell = True, cell
        main = self.body(["x", "y", *cell], 3, False, "x, y, f")
        return "\n".join(
            [
                "import math",
                "LIMIT, TABLE = 4, ((1, -2), (0, 5), (3, 3))",
                "def helper(x, y):",
                "    counts, levels, grid, n, scale, f = COUNTS, LEVELS, GRID, 2, 0.5, 1",
                *helper,
                "    return x - y",
                "def main(at, counts, levels, grid, n, scale):",
                f"    {', '.join(cell)}, = at",
                f"    x, y, f = {self.pick(*cell)}, {self.pick('n', *cell)}, 1",
                *main,
                "    return x, y, f",
            ]
        )


class SimulationWriter(Writer):
    """With casts that wrap, random numbers, a short vector and a local array."""

    def whole(self, names, depth=2):
        if not depth or self.random.random() < 0.6:
            return super().whole(names, depth)
        x, y, cast = self.whole(names, depth - 1), self.whole(names, 0), self.pick("uint8", "int16", "uint32", "int32")
        return self.pick(
            f"int((np.{cast}(np.int64({x})) * np.{cast}(113) ** 5 {self.pick('+', '^', '-')} abs({y})) % 89)",
            f"int(tally[{x} % 4])",
            f"oxteam.random.integers(n, {x}, low=-5, high=60)" if self.random.random() < 0.15 else x,
        )

    def real(self, names):
        if self.random.random() < 0.5:
            return super().real(names)
        return self.pick(f"float(v[{self.whole(names, 0)} % 3])", "float(v.max())", "oxteam.random.uniform(n, x)")

    def statement(self, names, depth, in_loop, result):
        if self.random.random() < 0.7:
            return super().statement(names, depth, in_loop, result)
        return self.pick(
            lambda: [f"tally[{self.whole(names, 1)} % 4] = {self.whole(names, 1)} % 50"],
            lambda: [f"v = 0.5 * v + 0.25 * POINTS[{self.pick(*names)} % 5]"],
            lambda: [f"v[{self.pick(*names)} % 3] *= 0.75"],
            lambda: [f"v {self.pick('+', '-')}= 0.125 * POINTS[{self.pick(*names)} % 5, ::-1]"],
        )

    def module(self):
        start = "    v, tally = np.ones(3), np.zeros(4, int)\n"
        text = re.sub(r"(?m)^def .*\n", lambda head: head[0] + start, super().module())
        return f"import numpy as np, oxteam\nPOINTS = np.arange(15, dtype='f4').reshape(5, 3) / 16\n{text}"


class AsPython:
    """An array whose elements are Python's own numbers."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        found = self.array[index]
        return AsPython(found) if found.ndim else found.item()


def generated(seed, folder):
    """The function, its shape, its arguments, and what CPython makes of it: an array, or the error's type."""
    writer, numbers = (SimulationWriter if seed >= SIMULATIONS else Writer)(seed), np.random.default_rng(seed)
    (path := folder / f"generated{seed}.py").write_text(writer.module())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    arrays = (
        numbers.integers(-50, 50, 80).astype(writer.pick("int64", "int32", "int16", "int8")),
        numbers.integers(0, 99, (75, 77)).astype(writer.pick("uint8", "uint16", "uint32", "uint64")),
        numbers.random((76, 78), np.float32),
    )
    module.COUNTS, module.LEVELS, module.GRID = wrapped = [AsPython(array) for array in arrays]
    try:
        with np.errstate(over="ignore"):
            expected = np.array([module.main(at, *wrapped, 3, 0.75) for at in np.ndindex(writer.shape)], float)
        expected = expected.reshape(*writer.shape, 3)
    except IndexError:
        expected = IndexError
    module.COUNTS, module.LEVELS, module.GRID = arrays
    return module.main, writer.shape, (*arrays, 3, 0.75), expected
