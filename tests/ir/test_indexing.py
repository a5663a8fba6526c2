"""Reading and writing by index, and views, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pirkit as pk
from tests.ir.programs import assert_same, computed, floats, program_of

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
_bounds = st.none() | st.integers(-6, 6)
_slices = st.builds(slice, _bounds, _bounds, st.sampled_from([None, 1, 2, -1, -2, 3]))


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@st.composite
def indices(draw, shape):
    """Any mixture of NumPy's kinds of index. It may be out of range, or fail to broadcast."""
    items = []
    for axis, size in enumerate(shape):
        positions = st.integers(-size, max(size - 1, 0))
        arrays = hnp.arrays(np.int64, st.sampled_from([(2,), (1,), (3, 1), (0,)]), elements=positions)
        masks = hnp.arrays(bool, st.sampled_from([(size,), shape[axis : axis + 2]]))
        items.append(draw(st.one_of(_slices, positions, arrays, masks, st.lists(positions, min_size=2, max_size=2))))
        if np.ndim(items[-1]) == 2 and items[-1].dtype == bool:
            break
    del items[draw(st.integers(0, len(items) + 2)) :]
    for extra in draw(st.lists(st.sampled_from([None, ..., True]), max_size=2)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def traced(function, x, index, symbolic):
    """`function(x, index)`. If `symbolic`, x has symbolic sizes and the index's arrays are inputs."""
    if not symbolic:
        return computed(lambda x: function(x, index), x)
    items = index if isinstance(index, tuple) else (index,)
    arrays = [item for item in items if isinstance(item, np.ndarray)]

    def with_tensors(x, *tensors):
        remaining = iter(tensors)
        given = tuple(next(remaining) if isinstance(item, np.ndarray) else item for item in items)
        return function(x, given if isinstance(index, tuple) else given[0])

    return computed(with_tensors, x, *arrays, shapes=[list("abcd"[: x.ndim]), *(array.shape for array in arrays)])


def has_mask(index):
    return any(np.asarray(item).dtype == bool for item in (index if isinstance(index, tuple) else [index]))


def agrees_with_numpy(function, x, index, symbolic):
    try:
        expected = function(x.copy(), index)
    except IndexError:
        return False
    try:
        assert_same(traced(function, x, index, symbolic), expected)
    except pk.PirError:
        # A symbolic size, such as the count of a mask, never broadcasts; and NumPy skips the checks of an empty read.
        if not ((symbolic and has_mask(index)) or x[index].size == 0):
            raise
    return True


@settings(max_examples=400)
@given(st.data(), shapes, st.booleans())
def test_reading(data, shape, symbolic):
    index = data.draw(indices(shape))
    if not agrees_with_numpy(lambda x, index: x[index], numbered(shape), index, symbolic):
        with pytest.raises(pk.PirError):
            traced(lambda x, index: x[index], numbered(shape), index, symbolic)


@settings(max_examples=400)
@given(st.data(), shapes, st.booleans(), st.integers(0, 4))
def test_writing(data, shape, symbolic, broadcast_axes):
    index = data.draw(indices(shape))

    def written(x, index):
        x[index] = -1 - numbered(region.shape[broadcast_axes:]).astype(np.int16)
        return x

    try:
        region = numbered(shape)[index]
    except IndexError:
        return
    assert agrees_with_numpy(written, numbered(shape), index, symbolic)


@st.composite
def view_steps(draw, array):
    """A function that gives a view, or a copy where NumPy has to make one."""
    kind = draw(st.sampled_from(["index", "transpose", "reshape"]))
    if kind == "index":
        index = draw(hnp.basic_indices(array.shape, min_dims=1, allow_newaxis=True))
        return lambda x: x[index]
    if kind == "transpose":
        axes = draw(st.permutations(range(array.ndim)))
        return lambda x: x.transpose(axes)
    first = draw(st.sampled_from([size for size in range(1, 7) if array.size % size == 0]))
    shape = draw(st.sampled_from([(array.size,), (first, array.size // first), (array.size // first, 1, first)]))
    return lambda x: x.reshape(shape)


@settings(max_examples=200)
@given(st.data())
def test_writes_pass_between_views_as_in_numpy(data):
    steps, array = [], numbered((2, 3, 4))
    for _ in range(data.draw(st.integers(1, 4))):
        steps.append(data.draw(view_steps(array)))
        array = steps[-1](array)

    def function(x):
        views = [x]
        for step in steps:
            views.append(step(views[-1]))
        for position, view in enumerate(views):
            view += 100**position % 97
        views[-1][..., :1] = -1
        return views

    for got, expected in zip(computed(function, numbered((2, 3, 4))), function(numbered((2, 3, 4))), strict=True):
        assert_same(got, expected)


def test_a_write_passes_through_a_composite_that_is_a_view():
    def function(x):
        flat = pk.flatten(x)
        flat[3] = -1
        x[0, 0] = -2
        return x, flat

    x, flat = computed(function, numbered((2, 2)))
    assert x.tolist() == [[-2, 1], [2, -1]]
    assert flat.tolist() == [-2, 1, 2, -1]


@pytest.mark.parametrize("strided", [lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::2], lambda x: x[:, :2]])
@pytest.mark.parametrize(
    ("ours", "numpys"), [(pk.flatten, lambda x: x.reshape(-1)), (lambda x: pk.unsqueeze(x, 0), lambda x: x[None])]
)
def test_a_composite_views_or_copies_a_strided_tensor_as_numpy_does(strided, ours, numpys):
    def function(x, op):
        y = op(strided(x))
        x += 100
        y[0] = -1
        return x, y

    got = computed(lambda x: function(x, ours), numbered((3, 4)))
    for each, expected in zip(got, function(numbered((3, 4)), numpys), strict=True):
        assert_same(each, expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: pk.unsqueeze(x, 0)])
def test_a_write_through_a_broadcast_is_refused(view):
    with pytest.raises(pk.PirError, match="write to the original"):
        computed(lambda x: view(pk.broadcast_to(x, [3, 2, 2])).__setitem__(0, 1), numbered((2, 2)))


def test_a_chain_of_views_may_be_longer_than_pythons_stack():
    def function(x):
        views = [x]
        for _ in range(1500):
            views.append(views[-1].T)
        x += 100
        views[-1][0] = -1
        views[701][2] = -2
        return x, views[-1], views[1]

    for each, expected in zip(computed(function, numbered((2, 3))), function(numbered((2, 3))), strict=True):
        assert_same(each, expected)


def test_inplace_version_counts_writes():
    with pk.Program() as prog:
        x = prog.input("x", [3, 3], "float32")
        copy, row, versions = x.copy(), x[0], [x.inplace_version]
        x[0] = 1
        versions.append(x.inplace_version)
        x += 1
        versions.append(x.inplace_version)
        x[0][1] = 5
        versions.append(x.inplace_version)
        x[1:] *= 2
        versions.append(x.inplace_version)
        x[1, 1] -= 2
        pk.set_value(x, 0, 0)
    assert [*versions, x.inplace_version] == [0, 1, 2, 3, 4, 5]
    assert (row.inplace_version, copy.inplace_version) == (5, 0)
    assert copy.value is prog.inputs["x"] is not x.value


@pytest.mark.parametrize("index_of", [lambda i: i, lambda i: (i, ...)])
def test_a_written_view_can_be_stored_where_its_index_has_moved_to(index_of):
    def function(x, i):
        index = index_of(i)
        row = x[index]
        row *= 2
        i += 1
        x[index] = row
        return x

    assert computed(function, numbered((3, 2)), np.int64(1)).tolist() == [[0, 1], [4, 6], [4, 6]]


def test_a_huge_step_is_clamped_so_that_the_text_reads_back():
    prog, feed = program_of(lambda x: x[:: -(2**70)], floats(1, 2))
    assert pk.interpret(pk.parse(str(prog)), feed)["y0"].tolist() == [2]


def test_a_write_reads_the_old_value_and_spares_the_callers_array(run):
    def shifted(x):
        x[1:] = x[:-1]
        return x

    x = floats(1, 2, 3)
    assert computed(shifted, x, run=run).tolist() == [1, 1, 2]
    assert x.tolist() == [1, 2, 3]


def test_positions_and_bounds_may_be_tensors(run):
    def function(x, i):
        x[i][1] = -1
        x[i + 1 :] = 0
        return x[: i + 2], x[x[:, 0] > 0]

    head, rows = computed(function, numbered((4, 2)), np.int32(1), shapes=[["n", 2], []], run=run)
    assert head.tolist() == [[0, 1], [2, -1], [0, 0]]
    assert rows.tolist() == [[2, -1]]


@pytest.mark.parametrize("position", [3, -4])
def test_an_index_out_of_range_is_an_index_error(run, position):
    for function in (lambda x, i: x[i], lambda x, i: pk.set_value(x, i, 0)):
        with pytest.raises(IndexError, match=f"{position} is out of range"):
            computed(function, floats(1, 2, 3), np.array([0, position]), run=run)
    prog, feed = program_of(lambda x: x[position], floats(1, 2, 3), shapes=[["n"]])
    with pytest.raises(IndexError, match=f"{position} is out of range"):
        run(prog, feed)


@pytest.mark.parametrize(
    "index", [1.5, "a", (0, 0), (..., ...), np.array([True]), np.array([0.5]), 2, [[0], [0, 1]]], ids=repr
)
def test_a_bad_index_is_refused_when_it_is_built(index):
    with pytest.raises(IndexError):
        program_of(lambda x: x[index], floats(1, 2))


def test_an_inplace_operator_keeps_the_type():
    with pytest.raises(pk.PirError, match="cannot put float64 into int32"):
        computed(lambda x: x.__imul__(0.5), np.ones(2, np.int32))
    with pytest.raises(pk.PirError, match="does not broadcast"):
        computed(lambda x: x.__iadd__(np.ones((2, 2), np.float32)), floats(1, 2))


def test_chained_slices_keep_a_short_size_and_may_run_out(run):
    def function(x):
        inner = x[1:-1][1:-1][3:][::-1][1:]
        return inner, *pk.grad(inner, [x])

    prog, _ = program_of(function, floats(0), shapes=[["n"]])
    assert str(prog.outputs["y0"].shape) == "(max(n - 8, 0),)"
    for size in (0, 3, 6, 10):
        expected = numbered(size)[5:-3][::-1]
        inner, gradient = run(prog, {"x0": numbered(size)}).values()
        assert_same(inner, expected)
        np.testing.assert_array_equal(gradient, np.isin(numbered(size), expected))


def test_a_list_may_hold_tensors_and_sizes():
    def function(x):
        x[0] = [x[1, 0], 7, x.shape[0]]
        return x[[x.argmin() // 3, 1, 0]]

    assert_same(computed(function, numbered((2, 3)), shapes=[["n", 3]]), function(numbered((2, 3))))
