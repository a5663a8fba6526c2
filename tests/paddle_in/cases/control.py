"""Branches and loops."""

import paddle
from paddle import nn

from tests.paddle_in.cases.registry import MATRIX, SEQUENCE, case


@case(MATRIX, linear=lambda: nn.Linear(6, 6))
def branches(x, linear):
    if x.shape[0] > 2:
        y = linear(x)
        if y.sum() > 0:
            y = y[:1]
    else:
        y = x * 2
    if x[0, 0] > 0:
        x = x + 1
    return [x, y]


@case(SEQUENCE)
def loops(x):
    total, grown, written = paddle.zeros_like(x[:, 0]), x[:, :1], paddle.zeros_like(x)
    for step in range(x.shape[1]):
        if x[0, step, 0] > 0:
            total = total + x[:, step]
        written[:, step] = total
        grown = paddle.concat([grown, total[:, None]], 1)
    while total.abs().sum() < 50:
        total = total * 2 + 1
    return [total, grown, written]


@case(SEQUENCE)
def list_in_a_loop(x):
    steps = []
    for step in range(x.shape[1]):
        steps.append(x[:, step] * 2)
    return [paddle.stack(steps, 1), paddle.concat(steps, 1), steps[0]]


@case(MATRIX)
def loop_with_break(x):
    count = paddle.zeros([1], "int64")
    while count < 10:
        x = x * 1.5
        if x.max() > 9:
            break
        count += 1
    return [x, count]


@case(SEQUENCE)
def names_bound_late(x):
    for step in range(x.shape[1]):
        last = x[:, step] + 1
    if x.sum() > 0:
        only_here = last * 2
        last = only_here + 1
    if x.mean() > 0.1:
        return last.sum(0)
    return last.mean(0)


@case(MATRIX)
def writes_in_regions(x):
    y = x + 1
    alias = y
    if x[0, 0] > 0:
        y[:, 0] = 5.0
    assert x.shape[0] > 0
    row = paddle.zeros([], "int64")
    while row < x.shape[0]:
        column = paddle.zeros([], "int64")
        while column < row:
            y[row, column] += 1
            column += 1
        row += 1
    return [y, alias * 2]
