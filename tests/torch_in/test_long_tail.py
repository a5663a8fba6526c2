"""Complex numbers, linear algebra and the rarer ops through `from_torch`. `opinfo.py` has many more calls."""

import numpy as np
import pytest
import torch
from torch import fft, linalg, special

import pirkit as pk
from tests.torch_in import opinfo
from tests.torch_in.opinfo import FunctionModule, assert_matches


def drawn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def test_rotary_embeddings_by_complex_numbers():
    def rotated(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * turns).flatten(-2)

    length = torch.export.Dim("length")
    assert_matches(rotated, drawn(2, 5, 8), drawn(5, 4), dynamic_shapes=[({1: length}, {0: length})], gradients=True)


def test_complex_numbers_have_a_last_axis_of_two_at_the_edges():
    def function(z, x):
        w = torch.cat([z.conj() / (z + 2j), z.exp() * x])[1:].T
        return w @ w.mH, (z**-2).log().sum(), z.angle() + z.abs() + z.conj().imag, torch.where(x > 0, z, 1 - 1j)

    prog = assert_matches(function, drawn(3, 4, dtype=torch.complex128), drawn(4), gradients=True, tolerance=1e-10)
    assert [x.shape for x in prog.inputs.values()] == [(3, 4, 2), (4,)]


def test_complex_layers_norms_and_comparisons():
    def function(z, w):
        y = torch.nn.functional.linear(z, w, w[:, 0])
        return y, torch.linalg.vector_norm(y, 3, 1), z == torch.cat([z[:1], z[1:].conj()]), z.real * (1 + 0j) != z.real

    assert_matches(function, drawn(3, 4, dtype=torch.complex64), drawn(2, 4, dtype=torch.complex64), gradients=True)


def test_functions_of_complex_numbers():
    def function(z, w):
        names = "sqrt", "rsqrt", "sin", "cos", "tan", "asinh", "atan", "log10", "log1p", "exp2", "sigmoid"
        reduced = z.prod(), z.prod(0, True), z.cumprod(1), z.var(1), z.std(correction=2), *torch.var_mean(z, 0)
        solved = linalg.inv(z), linalg.solve(z, w[0]), linalg.solve(z, w, left=False)
        others = z**w, 2**z, z**1.5, z.lerp(w, z), z.addmm(z, w, beta=2j), torch.ones_like(z, dtype=torch.float64)
        return *(getattr(z, name)() for name in names), *reduced, *solved, *others, (z * z.real.relu()).all(1)

    z, w = drawn(2, 3, 3, dtype=torch.complex128).detach()
    assert_matches(function, z.requires_grad_(), w.requires_grad_(), gradients=True, tolerance=1e-10)


def test_a_complex_draw_has_independent_parts_and_a_variance_of_one():
    prog = pk.from_torch(FunctionModule(torch.randn_like), (z := torch.ones(9999, dtype=torch.complex64),))
    (found,) = pk.interpret(prog, dict.fromkeys(prog.inputs, torch.view_as_real(z).numpy())).values()
    np.testing.assert_allclose(np.cov(found.T), np.eye(2) / 2, atol=0.05)


def test_an_op_without_a_complex_form_is_refused_by_name():
    with pytest.raises(pk.PirError, match=r"aten\.logaddexp.*for complex numbers"):
        pk.from_torch(FunctionModule(lambda z: z.logaddexp(z)), (torch.ones(2, dtype=torch.complex64),))


def test_the_signs_of_zeros():
    def function(x, y):
        return torch.stack([x % y, x.fmod(y), x.sign(), x.trunc(), x.round(), x.div(y, rounding_mode="floor")])

    x, y = torch.cartesian_prod(torch.tensor([0.0, -0.0, 0.25, -0.25, 4, -4]), torch.tensor([2.0, -2])).T.contiguous()
    prog = pk.from_torch(FunctionModule(function), (x, y))
    (found,) = pk.interpret(prog, dict(zip(prog.inputs, (x.numpy(), y.numpy()), strict=True))).values()
    np.testing.assert_array_equal(found.view("int32"), function(x, y).view(torch.int32))


def test_a_mask_may_select_more_elements_than_its_input_has():
    assert_matches(torch.masked_select, drawn(4), drawn(5, 4) > -1, gradients=True)


def test_bucketize_of_one_number_and_without_boundaries():
    def function(x, boundaries):
        return torch.bucketize(x[0], boundaries, out_int32=True), torch.bucketize(x, boundaries[:0], right=True)

    assert_matches(function, torch.tensor([0.5, 3.0]), torch.arange(4.0))


def test_fourier_transforms():
    def function(x, window):
        spectrum = torch.stft(x, 8, 2, window=window, return_complex=True)
        back = torch.istft(spectrum * 1j, 8, 2, window=window)
        return spectrum, back, fft.irfft2(fft.rfft2(x, norm="ortho"), (2, 9)), fft.ifft(x + 1j, norm="forward")

    assert_matches(function, drawn(3, 20), drawn(8), gradients=True, tolerance=1e-10)


def test_linear_algebra():
    def function(x, y):
        factor = linalg.cholesky(x @ x.mT + torch.eye(4), upper=True)
        solved = linalg.solve(x, y), linalg.lu_solve(*linalg.lu_factor(x), y.T[None], left=False), linalg.inv(x)
        return *solved, torch.cholesky_solve(y, factor, True), *linalg.qr(y.triu()), *linalg.lu(y), x.logdet()

    assert_matches(function, drawn(2, 4, 4), drawn(4, 3), gradients=True, tolerance=1e-9)


@pytest.mark.parametrize(("function", "message"), [(linalg.inv, "singular"), (linalg.cholesky, "positive definite")])
def test_a_matrix_that_eager_refuses_fails_the_run(function, message):
    prog = pk.from_torch(FunctionModule(function), (torch.eye(2),))
    with pytest.raises(pk.PirError, match=message):
        pk.interpret(prog, dict.fromkeys(prog.inputs, np.ones((2, 2), "float32")))


def test_special_functions_and_frequencies():
    def function(x):
        whole = torch.cat([x.round(), x.new_full([2], torch.nan)])
        functions = special.i1e(x), special.shifted_chebyshev_polynomial_v(x, 3), torch.igammac(x.abs(), x * x)
        counted = *torch.unique(whole, return_inverse=True), x.histc(3), *x.kthvalue(2), whole.nanmedian()
        return *functions, x.polygamma(2), *counted

    assert_matches(function, drawn(7))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_products_and_writes():
    def function(x, weight):
        index = torch.tensor([2, 0, 2])
        products = torch.bilinear(x, x, weight, None), torch.addbmm(x, weight, weight, beta=2)
        return *products, x.index_reduce(1, index, x * x, "mean"), x.put(index, x[0], True), x.nonzero_static(size=11)

    assert_matches(function, drawn(3, 3), drawn(3, 3, 3), gradients=True)


@pytest.mark.slow
def test_opinfo_has_no_wrong_result_for_these_families(monkeypatch):
    monkeypatch.setattr("sys.argv", ["opinfo", "--samples", "2", "--ops", r"^(special|fft)\.|cholesky|solve|gamma|qr$"])
    assert opinfo.main() == 0
