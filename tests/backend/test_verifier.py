"""No kernel reads what is not written, and the verifier notices if one does."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pirkit as pk
from pirkit.backend.fusion.storage import Storage
from pirkit.backend.loops.index import Index
from pirkit.backend.loops.ir import Load, Product, Store, Temporary, accesses_in
from pirkit.backend.rewriting import faster
from pirkit.backend.runtime.plan import Plan
from pirkit.backend.verifier import VerificationError, verify_kernels
from pirkit.backend.verifier.footprints import Footprint, Term
from tests.backend.programs import assert_compiles_right, built, kernels_of, normal

_FIRST = {"stride": [1, 3], "padding": 1, "dilation": [1, 2], "groups": 16}
_SECOND = {"padding": 1, "dilation": [3, 2], "groups": 31}


def _two_convs():
    """The bias's gradient sums a transposed value, which the input's gradient then needs in memory."""

    def gradients(x, w, b, u, c):
        y = pk.conv2d_transpose(pk.conv2d(x, w, b, **_FIRST), u, **_SECOND, data_format="NHWC")
        return pk.grad((y * c).sum(), [b, x])

    shapes = [(8, 16, 8, 94), (16, 1, 1, 3), (16,), (31, 5, 1, 2), (8, 14, 10, 155)]
    return built(gradients, *(normal(*shape) for shape in shapes))


def _sum_then_store():
    """The sum computes `turned` itself. A later kernel stores it, and only then are the sum's loops split."""

    def results(x, y):
        turned = x.transpose((1, 0))
        sums = turned.sum(1)
        regrouped = turned.reshape(35, 6).transpose((1, 0)).cumsum(1)
        return regrouped, sums + y.transpose((1, 0)).reshape(6)

    return built(results, normal(35, 6), normal(2, 3))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_value_that_is_summed_and_stored_gives_pytorchs_gradients(threads):
    prog, feed = _two_convs()
    x, w, b, u, c = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in feed.values())
    y = F.conv_transpose2d(F.conv2d(x, w, b, **_FIRST).permute(0, 3, 1, 2), u, **_SECOND).permute(0, 2, 3, 1)
    expected = torch.autograd.grad((y * c).sum(), [b, x])
    for actual, wanted in zip(pk.compile(prog, threads=threads)(feed).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_a_job_does_not_read_what_a_later_kernel_stores():
    assert_compiles_right(*_sum_then_store())


@pytest.mark.parametrize("case", [_two_convs, _sum_then_store])
def test_it_notices_a_job_that_sees_what_was_stored_after_it(case, monkeypatch):
    monkeypatch.setattr(faster, "patches_as_convs", lambda *_: set())  # the fold needs the value in memory
    monkeypatch.setattr(Storage, "including", lambda storage, value: storage._store(value) or storage)
    with pytest.raises(VerificationError, match="before it is written"):
        pk.compile(case()[0])


def test_it_notices_a_write_in_place_whose_old_value_is_still_needed(monkeypatch):
    def old_and_new(x):
        old = pk.cumsum(x)
        return pk.set_value(old, slice(2), 1.0) + old

    prog, _ = built(old_and_new, normal(9))
    pk.compile(prog)
    monkeypatch.setattr(Plan, "_may_overwrite", lambda *_: True)
    with pytest.raises(VerificationError, match="after it is overwritten"):
        pk.compile(prog)


def _softmax(x):
    return pk.softmax(x)


def _column_sums(x):
    return pk.broadcast_to(x, (40, *x.shape)).sum((0, 1))  # so long that the totals are kept in memory


def _padded(x):
    return pk.pad(x, [1, 1, 2, 2])


def _joined(x):
    return pk.concat([x, x * 2], 1)


def _product(x):
    return pk.tanh(x.transpose((1, 0)) @ x)


def _scattered(x):
    return pk.index_add(x * 2, (x[0] > 0).astype("int64"), 1, x)


def _accesses(kernels, kind, is_temporary):
    stages = [stage for kernel in kernels for stage in kernel.stages if hasattr(stage, "statements")]
    found = [access for stage in stages for access in accesses_in(stage.statements) if isinstance(access, kind)]
    return [access for access in found if isinstance(access.buffer, Temporary) == is_temporary]


def _stages_out_of_order(kernels):
    kernels[0].stages.reverse()


def _no_first_stage(kernels):
    del kernels[0].stages[0]


def _one_loop_for_two_stages(kernels):
    *_, writing, reading = kernels[0].stages
    writing.statements += reading.statements


def _every_row_reads_the_first(kernels):
    _accesses(kernels, Load, is_temporary=True)[0].index = Index({})


def _load_one_further(kernels):
    _accesses(kernels, Load, is_temporary=False)[0].index += 1


def _store_one_further(kernels):
    _accesses(kernels, Store, is_temporary=False)[0].index += 1


def _no_guard(kernels):
    _accesses(kernels, Load, is_temporary=False)[0].guard = None


def _rows_overlap(kernels):
    store = _accesses(kernels, Store, is_temporary=False)[0]
    store.index -= Index.of(kernels[0].blocked[0])


def _no_first_kernel(kernels):
    del kernels[0]


def _total_is_read_once(kernels):
    for load in _accesses(kernels, Load, is_temporary=True):
        load.repeats = ()


def _input_is_not_listed(kernels):
    kernels[0].reads.clear()


def _no_spare_rows(kernels):
    (product,) = (stage for kernel in kernels for stage in kernel.stages if isinstance(stage, Product))
    product.result.size -= Product.SPARE_ROWS * product.row_stride


def _scatter_in_vectors(kernels):
    kernels[-1].stages[0].sequential = False


@pytest.mark.parametrize(
    ("function", "plant", "problem"),
    [
        (_softmax, _stages_out_of_order, "its row has not written"),
        (_softmax, _every_row_reads_the_first, "its row has not written"),
        (_softmax, _one_loop_for_two_stages, "in the loop that writes it"),
        (_softmax, _load_one_further, "reads outside"),
        (_softmax, _store_one_further, "writes outside"),
        (_softmax, _rows_overlap, "from two rows"),
        (_softmax, _input_is_not_listed, "does not list"),
        (_column_sums, _no_first_stage, "its row has not written"),
        (_column_sums, _total_is_read_once, "in the loop that writes it"),
        (_padded, _no_guard, "reads outside"),
        (_padded, _load_one_further, "reads outside"),
        (_joined, _no_first_kernel, "unwritten"),
        (_joined, _store_one_further, "unwritten"),
        (_product, _no_spare_rows, "writes outside a temporary"),
        (_scattered, _no_first_kernel, "its row has not written"),
        (_scattered, _scatter_in_vectors, "from two lanes"),
    ],
)
def test_it_notices_a_fault_planted_in_a_kernel(function, plant, problem):
    kernels = kernels_of(built(function, normal(37, 48))[0])
    verify_kernels(kernels, (), {}, threads=2)
    plant(kernels)
    with pytest.raises(VerificationError, match=problem):
        verify_kernels(kernels, (), {}, threads=2)


def test_a_run_is_verified_only_on_request(monkeypatch):
    prog, feed = built(_softmax, normal(3, 5))
    run = pk.compile(prog)
    _input_is_not_listed(next(run._runner.segments()).kernels)  # harmless once the memory is planned
    with pytest.raises(VerificationError):
        run(feed)
    monkeypatch.delenv("PIRKIT_VERIFY_KERNELS")
    np.testing.assert_allclose(run(feed)["y0"].sum(1), 1, rtol=1e-6)


def test_what_footprints_claim_holds_for_each_of_their_points():
    rng, claims = random.Random(0), [0, 0]

    def footprint(extents):
        strides = {variable: rng.choice([-6, -2, -1, 1, 1, 2, 3, 4, 9, *[0] * 6]) for variable in extents}
        return Footprint({v: Term(stride, extents[v]) for v, stride in strides.items() if stride}, rng.randint(-2, 6))

    def at(footprint, point):
        return footprint.offset + sum(term.stride * point[variable] for variable, term in footprint.terms.items())

    for _ in range(2000):
        extents = {variable: rng.randint(2, 4) for variable in range(3)}
        points = list(itertools.product(*map(range, extents.values())))
        first, *others = (footprint(extents) for _ in range(3))
        elements = {at(first, point) for point in points}
        for variable in first.separated():
            claims[0] += 1
            assert len({(at(first, point), point[variable]) for point in points}) == len(elements)
        if first.includes(others[0]):
            claims[1] += 1
            assert {at(others[0], point) for point in points} <= elements
        kept = [at(first, point) for point in points if all(at(margin, point) >= 0 for margin in others)]
        assert first.bounds_where(others) == ((min(kept), max(kept)) if kept else None)
    assert min(claims) > 30
