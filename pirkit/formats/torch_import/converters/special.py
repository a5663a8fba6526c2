"""Special functions, and the parts of a floating-point number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pir import Tensor
from pirkit import ops as pk
from pirkit.formats.torch_import.table import Call, converted, converts

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(pk, name) for name in ("digamma", "erfinv", "igamma", "lgamma")},
    **{f"special_{name}": getattr(pk, name) for name in ("airy_ai", "erfcx", "log_ndtr", "ndtri", "zeta")},
    "special_zeta.self_scalar": pk.zeta,
    "special_zeta.other_scalar": pk.zeta,
    "igammac": functools.partial(pk.igamma, upper=True),
    "special_spherical_bessel_j0": pk.spherical_bessel_j0,
}
_BESSEL = {
    ("j", False): ["special_bessel_j0", "special_bessel_j1"],
    ("y", False): ["special_bessel_y0", "special_bessel_y1"],
    ("i", False): ["i0", "special_i1", "special_modified_bessel_i0", "special_modified_bessel_i1"],
    ("i", True): ["special_i0e", "special_i1e"],
    ("k", False): ["special_modified_bessel_k0", "special_modified_bessel_k1"],
    ("k", True): ["special_scaled_modified_bessel_k0", "special_scaled_modified_bessel_k1"],
}
_POLYNOMIALS = ("hermite_h", "hermite_he", "laguerre_l", "legendre_p", *(f"chebyshev_{kind}" for kind in "tuvw"))

for (_kind, _scaled), _names in _BESSEL.items():
    for _name in _names:
        _FUNCTIONS[_name] = functools.partial(pk.bessel, kind=_kind, order=int("1" in _name), scaled=_scaled)
for _kind in _POLYNOMIALS:
    for _prefix in ("", "shifted_") if "chebyshev" in _kind else ("",):
        for _overload in ("default", "x_scalar", "n_scalar"):
            _name = f"special_{_prefix}{_kind.replace('_', '_polynomial_')}.{_overload}"
            _FUNCTIONS[_name] = functools.partial(pk.orthogonal_polynomial, kind=_kind, shifted=bool(_prefix))
for _name, _function in _FUNCTIONS.items():
    converts(_name)(lambda call, *operands, function=_function: function(*call.operands(*operands)))

converts("polygamma")(lambda call, n, x: pk.polygamma(call.operands(x)[0], n))
converts("frexp.Tensor")(lambda call, x: pk.frexp(x))
converts("ldexp.Tensor")(lambda call, x, exponent: pk.ldexp(converted(x, call.dtype), exponent))


@converts("nextafter")
def nextafter(call: Call, x: Any, y: Any) -> Tensor:
    return pk.nextafter(converted(x, call.dtype), converted(y, call.dtype))
