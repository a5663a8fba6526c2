"""Random Python functions with nested control flow, aliases and writes. They run on NumPy arrays as they are."""

import random

ARRAYS = ("a", "b", "c")


class FunctionGenerator:
    """`def generated(a, b, n, log)`: two int64[4], an int64 and a list. `awkward` adds views and breaks."""

    def __init__(self, seed, awkward):
        self.random, self.awkward = random.Random(seed), awkward
        self.loops = 0

    def source(self):
        body = ["c = a + b", "k = 0", "s = a.sum()", *self.block(0, [], 4), "return a, b, c, k, s"]
        return "def generated(a, b, n, log):\n" + "".join(f"    {line}\n" for line in body)

    def pick(self, *options):
        return self.random.choice(options)

    def index(self, counters):
        return self.pick("0", "1", "-1", "k % 4", "n", *(f"{counter} % 4" for counter in counters))

    def scalar(self, counters):
        array = self.pick(*ARRAYS)
        return self.pick(f"{array}[{self.index(counters)}]", f"{array}.sum()", "s", "n")

    def array(self, counters):
        x, y = self.pick(*ARRAYS), self.pick(*ARRAYS)
        options = [x, f"{x}.copy()", f"{x} - {y}", f"({x} * 3 + k) % 7", f"{x} + {self.scalar(counters)}"]
        options += [f"({x} if {self.test(counters, 1)} else {y})", *([f"{x}[::-1]"] if self.awkward else [])]
        return self.pick(*options)

    def test(self, counters, depth=0):
        if depth < 2 and self.random.random() < 0.3:
            left, right = self.test(counters, depth + 1), self.test(counters, depth + 1)
            return self.pick(f"({left} and {right})", f"({left} or {right})", f"not {left}")
        x, y = self.scalar(counters), self.scalar(counters)
        return self.pick(f"{x} > {y}", f"{x} % 2 == 0", f"{x} % 3", f"-2 < {x} <= 3", "k < 2")

    def block(self, depth, counters, most=2):
        return [line for _ in range(self.random.randint(1, most)) for line in self.statement(depth, counters)]

    def suite(self, head, depth, counters):
        return [head, *(f"    {line}" for line in self.block(depth + 1, counters))]

    def statement(self, depth, counters):
        roll = self.random.random()
        if depth < 3 and roll < 0.3:
            lines = self.suite(f"if {self.test(counters)}:", depth, counters)
            return lines + (self.suite("else:", depth, counters) if self.random.random() < 0.5 else [])
        if depth < 3 and len(counters) < 2 and roll < 0.5:
            return self.loop(depth, counters)
        if depth and roll < 0.62:
            jump = self.pick(
                f"return b, a, c, k + 1, {self.scalar(counters)} + 0", *(["break", "continue"] * len(counters))
            )
            return [f"if {self.test(counters)}:", f"    {jump}"]
        return [self.simple(counters)]

    def loop(self, depth, counters):
        self.loops += 1
        counter = f"i{self.loops}"
        inner = [*counters, counter]
        if self.random.random() < 0.4:
            head, *body = self.suite(f"while {counter} < 3 and {self.test(counters)}:", depth, inner)
            lines = [f"{counter} = 0", head, f"    {counter} += 1", *body]
        else:
            lines = self.suite(
                f"for {counter} in {self.pick('range(n)', 'range(2)', 'range(n, -1, -1)')}:", depth, inner
            )
        return lines + (self.suite("else:", depth, counters) if self.random.random() < 0.2 else [])

    def simple(self, counters):
        x, y = self.random.sample(ARRAYS, 2)
        options = [
            f"{x} = {self.array(counters)}",
            f"{x} = {self.array(counters)}",
            f"{x}, {y} = {y}, {x}",
            f"{x}[{self.index(counters)}] = {self.scalar(counters)} + 1",
            f"{x}[{self.index(counters)}] -= k + 1",
            f"{x}[1:] = {y}[:-1]",
            f"{x} += {y}",
            "k += 1",
            f"s += {self.scalar(counters)}",
        ]
        return self.pick(*options, *([f"log.append(int({self.scalar(counters)}))", "log.append(0)"] * self.awkward))
