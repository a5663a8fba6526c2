"""Functions with control flow on tensors, grouped by what capture must make of them."""

import itertools

import numpy as np

from tests.capture.oracle import among

ONE_GRAPH, WITH_COUNT, BREAKING = [], [], []


def sign_flipped(x):
    if x.sum() < 0:
        return -x
    return x


@among(ONE_GRAPH)
def if_elif_else(x):
    if x.sum() > 10:
        y = x * 2
    elif x.sum() > 0:
        y = x + 1
    else:
        y = -x
    return y


@among(ONE_GRAPH)
def in_a_called_function(x):
    return sign_flipped(x * 2) + 1


@among(ONE_GRAPH)
def early_returns(x):
    if x[0] > 10:
        return x, 1
    y = x * 3
    if y[0] < 0:
        return y - 1, 2
    return y, 3


@among(ONE_GRAPH)
def boolean_operators(x):
    if (x[0] > 0 and not x[1] < 0) or x[2] == -3:
        x = x + 100
    return x, x[0] and x[1], (x[0] - 101) or x[2], not x[0] > 0, 0 < x[1] < 103


@among(ONE_GRAPH)
def conditional_expression(x):
    return (x if x[0] > 0 else x * x) * (2 if x[1] > 0 else 0.5)


@among(ONE_GRAPH)
def while_with_python_counter(x):
    steps = 0
    while abs(x).sum() < 30:
        x = x * 2
        steps += 1
    return x * steps, steps


@among(ONE_GRAPH)
def endless_loop_left_by_return(x):
    while True:
        x = x * 2
        if abs(x[0]) > 20:
            return x


@among(ONE_GRAPH)
def set_just_before_break(x):
    while True:
        x = x * 2
        if abs(x[0]) > 20:
            found = x + 1
            break
    return found


@among(ONE_GRAPH)
def long_range_left_by_break(x):
    for i in range(10**9):
        x = x + i
        if x[0] > 41:
            break
    return x, i


@among(ONE_GRAPH)
def loop_over_a_list_with_jumps_and_else(x):
    for factor in [2, 3, 4, 5, 6, 7]:
        if x[1] == 4:
            x = x + 1
            continue
        if x[0] > 50:
            break
        x = x * factor
    else:
        x = x - 0.5
    return x


@among(ONE_GRAPH)
def range_whose_index_python_needs(x):
    weights = [1, 2, 3, 4, 5, 6, 7, 8]
    for i in range(8):
        x = x + weights[i]
        if x[0] > 12:
            break
    return x


@among(ONE_GRAPH)
def endless_count(x):
    for i in itertools.count(1):
        x = x * 2 * i
        if abs(x[0]) > 30:
            break
    return x, i


@among(ONE_GRAPH)
def nested_iterators_left_by_break(x):
    for i, (a, b) in enumerate(zip([1, 2, 3], reversed([4, 5, 6]), strict=True)):
        x = x + a * b * i
        if x[0] > 10:
            break
    return x


@among(ONE_GRAPH)
def containers_leave_regions(x):
    state = {"a": x, "b": (x + 1, 0)}
    while abs(state["a"]).sum() < 20:
        state = {"a": state["a"] * 2, "b": (state["a"], state["b"][1] + 1)}
    return state


@among(ONE_GRAPH)
def walrus_in_tests(x):
    while (size := abs(x).sum()) < 20:
        x = x * size
    if (first := x[0]) > 0:
        x = x + first
    return x, size


@among(ONE_GRAPH)
def closures_and_comprehensions(x):
    def scaled(k):
        return y * k

    if x[0] > 0:
        y = x + 1
        parts = [y * i for i in range(3)]
    else:
        y = x - 1
        parts = [y, y, y]
    return sum(parts) + scaled(2) + sum(y * k for k in (1, 2))


@among(ONE_GRAPH)
def try_and_finally(x):
    y = x.copy()
    try:
        if x[0] > 0:
            return y
        y[0] = {}["missing"] if x.ndim == 2 else 5
    except KeyError:
        y = -y
    else:
        y[1] = 7
    finally:
        y += 1
    return y * 2


@among(ONE_GRAPH)
def plain_generator(x):
    def powers(base):
        for exponent in range(3):
            yield base**exponent

    total = x * 0
    for power in powers(x):
        total = total + power if power[0] > 1 else total
    return total


@among(ONE_GRAPH)
def built_ins_on_scalars(x):
    return max(x[0], x[1]), min([x[2], x[0], x[1]]), len(x), x[0] in (1, 40), isinstance(x, np.ndarray)


@among(ONE_GRAPH)
def shapes_differ_between_paths(x):
    y = x[x > 0] if x[0] > 0 else x[:2]
    return y * 2, y.shape[0]


@among(ONE_GRAPH)
def loop_over_a_selection(x):
    total = x[0] * 0
    for item in x[x > 0]:
        total += item
    return total


@among(ONE_GRAPH)
def scalars_are_not_written_in_place(x):
    total = x.sum()
    before = total
    total += 1
    return before, total


@among(ONE_GRAPH)
def write_reaches_the_argument_on_one_path(x):
    y = x
    if x[0] > 0:
        y = x * 2
    y[1] = 77
    x[2] = 88
    return y


@among(WITH_COUNT)
def range_of_a_tensor(x, n):
    for i in range(n):
        x[i] += i + 1
    for i in range(n, 0, -2):
        x = x * i
    return x


@among(WITH_COUNT)
def nested_loops(x, n):
    count = 0
    for i in range(n):
        for j in range(i, n):
            if j == 1:
                continue
            count += 1
            if count == 3:
                return x * count
            x = x + j
    return x - count


@among(WITH_COUNT)
def buffers_swap_in_a_loop(x, n):
    front, back = x, x * 0
    for _ in range(n):
        back[...] = front + 1
        front, back = back, front
    front[0] = -5
    return front, back


@among(WITH_COUNT)
def first_iteration_alone_writes_the_argument(x, n):
    previous = x * 0
    for i in range(n):
        x[0] = i + 10
        previous, x = x, x + 1
    previous += 100
    return x, previous


@among(WITH_COUNT)
def zero_dimensional_argument(x, n):
    if n > 1:
        n = n + 1
    old = n
    n += 10
    return old + 0, n + 0


@among(WITH_COUNT)
def short_circuit_protects_an_index(x, n):
    i = n + 0
    while i < 3 and x[i] < 10:
        i += 1
    return i


@among(BREAKING)
def ranks_differ(x):
    return x if x[0] > 0 else x.sum()


@among(BREAKING)
def returns_nothing_on_one_path(x):
    if x[0] > 0:
        return x + 1


@among(BREAKING)
def python_objects_differ(x):
    name = "up" if x[0] > 0 else "down"
    return name, x


@among(BREAKING)
def recursion_on_a_tensor(x):
    return x if abs(x[0]) > 10 else recursion_on_a_tensor(x * 2)


@among(BREAKING)
def write_through_a_view_chosen_by_a_tensor(x):
    part = x[:2] if x[0] > 0 else x[1:]
    part[0] = 9
    return x


@among(BREAKING)
def list_chosen_by_a_tensor(x):
    a, b = [x], [x + 1]
    chosen = a if x[0] > 0 else b
    chosen.append(x * 2)
    return a, b


@among(BREAKING)
def numpy_array_chosen_by_a_tensor(x):
    table = np.zeros(3, "float32")
    y = table if x[0] > 0 else x * 2
    y[0] = 5
    return table, y


@among(BREAKING)
def first_set_in_a_loop(x):
    while abs(x[0]) < 100:
        x = x * 3
        last = x + 1
    return last


@among(BREAKING)
def closure_writes_a_variable(x):
    count = 0

    def bump():
        nonlocal count
        count += 1

    if x[0] > 0:
        bump()
    return x * count


@among(BREAKING)
def iterator_is_used_after_a_break(x):
    numbers = iter([1, 2, 3, 4])
    for number in numbers:
        if x[0] * number > 1:
            break
    return x * sum(numbers)
