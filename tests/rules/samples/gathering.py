import numpy as np

from prim_rules import gathering as rules
from tests.rules.sample_arrays import integers, normal
from tests.rules.sample_table import Case

REDUCERS = {"assign": lambda items: items[-1], "add": sum, "mul": np.prod, "amax": max, "amin": min, "mean": np.mean}


def reversed_steps(x, lengths, time_axis=0, batch_axis=1):
    y = x.copy()
    for row, length in zip(np.moveaxis(y, (batch_axis, time_axis), (0, 1)), lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return y


def positions(size, *shape):
    return integers(-size, size, *shape)


def written(x, writes, reduce, include_self=True):
    """`x` after writes, each a place and a value, element by element."""
    result, arrivals = x.copy(), {}
    numbers = np.arange(x.size).reshape(x.shape)
    for place, value in writes:
        for number, item in zip(np.ravel(numbers[place]), np.ravel(value), strict=True):
            arrivals.setdefault(number, [x.flat[number]] * include_self).append(item)
    for number, items in arrivals.items():
        result.flat[number] = REDUCERS[reduce](items)
    return result


def along(indices, axis):
    for place in np.ndindex(indices.shape):
        yield (*place[:axis], indices[place], *place[axis:][1:])


def gather_elements(x, indices, axis=0):
    return np.array([x[place] for place in along(indices, axis)], x.dtype).reshape(indices.shape)


def scatter_elements(x, indices, updates, axis=0, reduce="assign"):
    return written(x, zip(along(indices, axis), updates.flat, strict=True), reduce)


def put_along_axis(arr, indices, values, axis, reduce="assign", include_self=True):
    shape = list(arr.shape)
    shape[axis] = indices.shape[axis]
    writes = zip(along(np.broadcast_to(indices, shape), axis), np.broadcast_to(values, shape).flat, strict=True)
    return written(arr, writes, reduce, include_self)


def gather_nd(x, index, batch_dims=0):
    if batch_dims:
        return np.stack([gather_nd(*pair, batch_dims - 1) for pair in zip(x, index, strict=True)])
    return x[tuple(np.moveaxis(index, -1, 0))]


def put_nd(x, index, updates, reduce="assign"):
    return written(x, ((tuple(index[place]), updates[place]) for place in np.ndindex(index.shape[:-1])), reduce)


def scatter(x, index, updates, overwrite=True):
    return written(x, zip(index, updates, strict=True), "assign" if overwrite else "add", include_self=False)


def index_add(x, index, axis, value):
    return written(x, (((*[slice(None)] * axis, at), value.take(i, axis)) for i, at in enumerate(index)), "add")


SAMPLES = [
    Case(rules.reverse_sequences, normal(5, 3, 2), np.array([5, 0, 3]), reference=reversed_steps),
    Case(rules.reverse_sequences, normal(2, 4), np.array([1, 4]), 1, 0, reference=reversed_steps),
    Case(rules.gather_elements, normal(4, 5), positions(5, 3, 6), axis=1, reference=gather_elements),
    Case(rules.gather_elements, normal(4, 5), positions(4, 2, 5), reference=gather_elements),
    *(
        Case(rules.scatter_elements, normal(4, 5), positions(5, 3, 6), normal(3, 6), 1, how, reference=scatter_elements)
        for how in REDUCERS
    ),
    *(
        Case(
            rules.put_along_axis, normal(3, 4), positions(3, 5, 1), normal(5, 4), 0, how, own, reference=put_along_axis
        )
        for how, own in [("add", True), ("assign", True), ("mul", False), ("amax", False), ("mean", False)]
    ),
    Case(rules.gather_nd, normal(4, 5, 3), positions(4, 6, 2), reference=gather_nd),
    Case(rules.gather_nd, normal(4, 5, 3), positions(5, 4, 6, 1), batch_dims=1, reference=gather_nd),
    *(
        Case(rules.put_nd, normal(4, 5, 3), positions(4, 7, 2), normal(7, 3), how, reference=put_nd)
        for how in ("assign", "mul", "mean")
    ),
    Case(rules.scatter_nd_add, normal(4, 3), positions(4, 7, 1), normal(7, 3), reference=lambda *a: put_nd(*a, "add")),
    Case(
        rules.scatter_nd,
        positions(3, 7, 2),
        normal(7),
        [3, 4],
        reference=lambda index, updates, shape: put_nd(np.zeros(shape, updates.dtype), index, updates, "add"),
    ),
    Case(rules.scatter, normal(4, 3), positions(4, 5), normal(5, 3), reference=scatter),
    Case(rules.scatter, normal(4, 3), positions(4, 5), normal(5, 3), overwrite=False, reference=scatter),
    Case(rules.index_add, normal(3, 4), positions(4, 5), 1, normal(3, 5), reference=index_add),
]
