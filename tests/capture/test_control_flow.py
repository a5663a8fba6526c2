import numpy as np
import pytest

import pirkit as pk
from tests.capture.control_flow_functions import (
    BREAKING,
    ONE_GRAPH,
    WITH_COUNT,
    early_returns,
    if_elif_else,
    long_range_left_by_break,
    while_with_python_counter,
    write_reaches_the_argument_on_one_path,
)
from tests.capture.oracle import SIGNS, assert_same, check, check_one_graph, floats, line_of

COUNTS = [(floats(1, 2, 3), np.array(n)) for n in (0, 1, 3)]


@pytest.mark.parametrize("function", ONE_GRAPH)
def test_control_flow_becomes_one_graph(function, compiled):
    check_one_graph(function)
    assert len(compiled) == 1


@pytest.mark.parametrize("function", WITH_COUNT)
def test_loops_of_a_tensor_length_become_one_graph(function, compiled):
    check_one_graph(function, COUNTS)
    assert len(compiled) == 1


@pytest.mark.parametrize("function", [*ONE_GRAPH, *WITH_COUNT])
def test_control_flow_means_the_same_after_a_break(function):
    def after_a_break(x, *rest):
        float(x[0])
        return function(x, *rest)

    check(after_a_break, COUNTS if function in WITH_COUNT else SIGNS)


@pytest.mark.parametrize("function", BREAKING)
def test_what_no_region_can_hold_breaks_the_graph(function):
    assert check(function).explain()
    with pytest.raises(pk.PirError, match="graph break"):
        check(function, full_graph=True)


@pytest.mark.parametrize("function", [early_returns, while_with_python_counter, write_reaches_the_argument_on_one_path])
def test_control_flow_in_kernels(function, kernels):
    check_one_graph(function)


def test_a_python_number_never_widens_an_op():
    @pk.to_static(full_graph=True)
    def function(x):
        whole, real = (2, 0.5) if x[0] > 0 else (3, 1.5)
        return pk.maximum(x, whole), pk.clip(x, real, whole), pk.take(x, whole), x.astype("int8") * whole

    expected = floats(2, 2, 3), floats(1, 2, 2), np.float32(3), np.array([2, 4, 6], "int8")
    assert_same(function(floats(1, 2, 3)), expected)


def test_a_gradient_goes_through_a_range_that_a_tensor_ends():
    @pk.to_static
    def function(x):
        for _ in range(10):
            x = x * 2
            if x[0] > 7:
                break
        return x.sum()

    prog = function.program(floats(1, 2))
    with prog:
        prog.output("gradient", pk.grad(prog.outputs["output"], [prog.inputs["x"]])[0])
    assert_same(pk.interpret(prog, {"x": floats(1, 2)})["gradient"], floats(8, 8))


def test_a_long_range_is_one_loop():
    counts = pk.to_static(long_range_left_by_break).program(floats(1, 2, 3)).op_counts()
    assert counts["while"] == 1
    assert counts.total() < 100


def test_a_variable_set_on_one_branch_is_an_error_with_its_name_and_line():
    def function(x):
        if x.sum() > 0:
            bonus = x * 2
        return bonus + 1

    message = f"'bonus' is read on line {line_of(function, 3)}.*branch on line {line_of(function, 1)}"
    with pytest.raises(pk.PirError, match=message):
        pk.to_static(function)(floats(1, 2))


def test_a_variable_set_on_one_branch_is_fine_if_never_read():
    def function(x, verbose=False):
        if x.sum() > 0:
            scratch = x * 2
            x = scratch + 1
        return scratch if verbose else x

    check_one_graph(function)


def test_the_truth_of_several_elements_is_an_error():
    with pytest.raises(ValueError, match="ambiguous"):
        pk.to_static(lambda x: x if x > 0 else -x)(floats(1, 2))


def test_an_error_in_a_branch_is_raised_only_if_it_is_taken():
    @pk.to_static
    def function(x):
        x[1] = 7
        if x[0] < 0:
            raise KeyError("negative")
        return x + 1

    np.testing.assert_array_equal(function(floats(1, 2)), [2, 8])
    x = floats(-1, 2)
    with pytest.raises(KeyError, match="negative"):
        function(x)
    np.testing.assert_array_equal(x, [-1, 7])


def test_a_handler_gets_an_error_that_depends_on_data():
    def function(x, i):
        try:
            y = x[i] * 2
        except IndexError:
            y = x[0]
        return y

    check(function, [(floats(1, 2, 3), np.array(i)) for i in (1, 5, 2)])


def test_methods_keep_super_private_names_and_properties():
    class Base:
        def apply(self, x):
            return x + 1

    class Scaler(Base):
        def __init__(self):
            self.__factor = 3

        @property
        def factor(self):
            return self.__factor

        def apply(self, x):
            if x[0] > 0:
                return super().apply(x) * self.factor
            return x * self.__factor

    check_one_graph(Scaler().apply)
    check_one_graph(lambda x: Scaler().apply(x))


def test_lambdas_on_one_line_are_told_apart():
    for function in (lambda x: x + 1 if x[0] > 0 else x, lambda x: (lambda y: y * 2)(x) if x[0] > 0 else -x):
        check_one_graph(function)


def test_a_static_function_adds_its_control_flow_to_an_open_program():
    with pk.Program() as prog:
        prog.output("y", pk.to_static(if_elif_else)(prog.input("x", ["n"], "float32")))
    for (x,) in SIGNS:
        np.testing.assert_array_equal(pk.interpret(prog, {"x": x})["y"], if_elif_else(x))
