"""Python numbers that depend on a tensor stay Python's where 64 bits would differ."""

import pytest

import pirkit as pk
from tests.capture.oracle import check, check_one_graph, floats

TAME, WILD = floats(3), floats(80)


def doubles_past(x):
    k = 1
    while k < 2.0 ** x[0]:
        k *= 2
    return k


def fibonacci(x):
    a, b = 0, 1
    for _ in range(x[0].astype("int64") * 2):
        a, b = b, a + b
    return a


def after_a_branch(formula):
    return lambda x: formula(5 if x[0] < 10 else 0)


OVERFLOWS = [
    doubles_past,
    fibonacci,
    after_a_branch(lambda k: 1 << (70 - 10 * k)),
    after_a_branch(lambda k: (7 - k) ** 30),
    after_a_branch(lambda k: (k - 1.0) ** 0.5),
]
DIVISIONS = [after_a_branch(f) for f in (lambda k: 1 / k, lambda k: 7 // k, lambda k: 7 % k, lambda k: (k * 1.0) ** -1)]


@pytest.mark.parametrize("function", OVERFLOWS)
def test_a_number_beyond_64_bits_is_pythons(function):
    assert pk.to_static(function)(WILD) == function(WILD)
    with pytest.raises(OverflowError, match="64-bit") as raised:
        check_one_graph(function, [(TAME,)])(WILD)
    assert isinstance(raised.value, pk.PirError)


@pytest.mark.parametrize("function", DIVISIONS)
def test_division_by_zero_raises(function):
    for static in pk.to_static(function), check_one_graph(function, [(TAME,)]):
        with pytest.raises(ZeroDivisionError):
            static(WILD)


@pytest.mark.parametrize("with_break", [False, True])
def test_a_handler_gets_the_division_by_zero(with_break):
    @pk.to_static
    def guarded(x):
        if with_break:
            float(x[0])
        try:
            return DIVISIONS[0](x)
        except ZeroDivisionError:
            return -1.0

    assert (guarded(TAME), guarded(WILD)) == (0.2, -1.0)


def test_a_fault_leaves_state_alone_and_is_no_output_of_a_program(kernels):
    layer = pk.Layer()
    layer.register_buffer("calls", floats(0))

    @pk.to_static(full_graph=True)
    def counted(x):
        layer.calls += 1
        return fibonacci(x)

    with pytest.raises(OverflowError):
        counted(WILD)
    assert counted(TAME) == 8 and layer.calls.numpy() == 1
    assert list(counted.program(TAME).outputs) == ["output"]


def enumerates(x):
    total = x[0] * 0
    for i, item in enumerate(reversed(x), 1):
        total = total * 2 + i * item
    return total


def zips(x):
    total = x[0] * 0
    for i, (a, b), j in zip(range(9, 0, -2), zip(x, x[1:]), reversed(range(1, len(x) + 3, 3))):  # noqa: B905, RUF007
        total = total * 2 + a * i - b * j
    return total


def counts_down(x):
    for i in reversed(range((x > 0).sum())):
        if x[i] > 2:
            break
        x[i] = i
    return x


def converts(x):
    count = 0
    for item in x:
        count += 1 if item > 0 else 0
    return x * float(len(x)), float(count), int(count > 1), bool(count), int(count)


LENGTHS = [(floats(1),), (floats(-1, -2),), (floats(1, 2, 3, -4, 1),), (floats(3, 1, 1, 2, 1, 1, 1, 1),)]


@pytest.mark.parametrize("function", [enumerates, zips, counts_down, converts])
def test_a_symbolic_length_is_counted_in_the_graph(function, compiled):
    check_one_graph(function, LENGTHS, input_spec=[pk.InputSpec([None])])
    assert len(compiled) == 1
    check(function, LENGTHS)


def test_python_counts_what_is_zipped_with_a_list_or_has_a_side_effect():
    def function(x):
        seen = []
        for i, name in zip(range((x > 0).sum()), "abc"):  # noqa: B905
            seen.append(name * i)
        for i, item in enumerate(reversed(x[x > 0])):
            seen.append((i, item))
        return seen

    check(function, LENGTHS)
