"""Edits and substitutions do work in proportion to what they touch. The work is counted, not timed."""

import sys
import tracemalloc

import pytest

import pirkit as pk
from pir import dims
from pir.collector import collector_paused

FEW, MANY = 50, 400


def lines_run(action):
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    with collector_paused():  # a collection would run other objects' callbacks
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(outer)
    return count


@collector_paused()
def bytes_needed(action):
    """Shows a copy that is made in one line."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


EDITS = {
    "set_operand": lambda prog, op, position, old, new: op.set_operand(position, new),
    "replace_uses": lambda prog, op, position, old, new: old.replace_uses(new),
    "replace_with": lambda prog, op, position, old, new: old.op.replace_with(new),
    "output": lambda prog, op, position, old, new: prog.output(f"extra{position}", new),
}


def later_edit(edit, width):
    """One more edit of a program whose concat and whose results have `width` operands."""
    with pk.Program() as prog:
        x = prog.input("x", [1], "float32")
        parts = [(-x).value for _ in range(width)]
        op = pk.concatenate(parts).value.op
        for position, part in enumerate(parts):
            prog.output(f"y{position}", part)
    edit(prog, op, 0, parts[0], x.value)  # the first one may make the operands editable
    return lambda: edit(prog, op, 1, parts[1], x.value)


@pytest.mark.parametrize("name", EDITS)
def test_an_operand_edit_costs_the_same_however_many_operands_there_are(name):
    edit = EDITS[name]
    assert lines_run(later_edit(edit, MANY)) == lines_run(later_edit(edit, FEW))
    one_copy = 8 * (MANY - FEW)
    assert bytes_needed(later_edit(edit, MANY)) - bytes_needed(later_edit(edit, FEW)) < one_copy / 2


@pytest.mark.parametrize("function", [dims.substitute, dims.evaluate])
def test_a_size_is_worked_out_without_a_look_at_the_other_symbols(function):
    size = dims.symbol("n") // 2 + 1

    def work(others):
        sizes = {**{dims.fresh_symbol(): 1 for _ in range(others)}, dims.symbol("n"): 6}
        return lines_run(lambda: function(size, sizes))

    assert 0 < work(MANY) <= work(FEW)


def test_substitution_is_linear_in_the_terms_of_a_size():
    def work(count):
        renamed = {dims.fresh_symbol(): dims.fresh_symbol() for _ in range(count)}
        size = dims.total(renamed)
        lines = lines_run(lambda: dims.substitute(size, renamed))
        assert dims.substitute(size, renamed).symbols == set(renamed.values())
        return lines

    assert work(MANY) < 1.2 * MANY / FEW * work(FEW)
