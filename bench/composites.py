"""Single composites, forward and with their gradients. Each peer runs its own best op for the job."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.harness.case import Call, Case
from bench.harness.libraries import inductor, jax_call, normal, onnx_model, onnxruntime_call, pirkit_call, torch_call

_SIZES = ((128, 768), (4096, 1024))
_EPSILON = 1e-5
_DROP = 0.1


@dataclass(frozen=True)
class Formula:
    """One computation in each library's words. A function takes the library's namespace, then the operands."""

    name: str
    operands: str
    """One letter each: x and z are matrices, w and b have a row's length, and t holds a column number for each row."""
    pirkit: Callable[..., Any]
    torch: Callable[..., Any]
    jax: Callable[..., Any]
    onnx: str
    result: Callable[[int, int], tuple[int, ...]] = lambda rows, columns: (rows, columns)


def _gated_norm(ops: Any, x: Any, z: Any) -> Any:
    """An op that no library has a kernel for."""
    gated = x * ops.tanh(z)
    return gated / ops.sqrt((gated * gated).mean(-1)[:, None] + _EPSILON)


def _users_rule(pk: Any, x: Any, z: Any) -> Any:
    return pk.register_composite("gated_norm", override=True)(lambda x, z: _gated_norm(pk, x, z))(x, z)


def _jax_layer_norm(jax: Any, x: Any, w: Any, b: Any) -> Any:
    return jax.nn.standardize(x, epsilon=_EPSILON) * w + b


def _jax_dropout_norm(jax: Any, x: Any, z: Any, w: Any, b: Any, seed: Any) -> Any:
    kept = jax.random.bernoulli(jax.random.key(seed), 1 - _DROP, x.shape)
    return _jax_layer_norm(jax, jax.numpy.where(kept, x / (1 - _DROP), 0) + z, w, b)


def _softmax(name: str, axis: int) -> Formula:
    return Formula(
        name,
        "x",
        lambda pk, x: pk.softmax(x, axis),
        lambda torch, x: torch.softmax(x, axis),
        lambda jax, x: jax.nn.softmax(x, axis),
        f"y = Softmax <axis = {axis}> (x)",
    )


def _mean(name: str, axis: int) -> Formula:
    def mean(library: Any, x: Any) -> Any:
        return x.mean(axis)

    nodes = f"axes = Constant <value = int64[1] {{{axis}}}> () y = ReduceMean <keepdims = 0> (x, axes)"
    return Formula(name, "x", mean, mean, mean, nodes, lambda *shape: (shape[1 - axis],))


_FORMULAS = [
    _softmax("softmax", 1),
    _softmax("softmax, first axis", 0),
    Formula(
        "layer_norm",
        "xwb",
        lambda pk, x, w, b: pk.layer_norm(x, w.shape, w, b, _EPSILON),
        lambda torch, x, w, b: torch.nn.functional.layer_norm(x, w.shape, w, b, _EPSILON),
        _jax_layer_norm,
        "y = LayerNormalization (x, w, b)",
    ),
    Formula(
        "add + layer_norm",
        "xzwb",
        lambda pk, x, z, w, b: pk.layer_norm(x + z, w.shape, w, b, _EPSILON),
        lambda torch, x, z, w, b: torch.nn.functional.layer_norm(x + z, w.shape, w, b, _EPSILON),
        lambda jax, x, z, w, b: _jax_layer_norm(jax, x + z, w, b),
        f"y = com.microsoft.SkipLayerNormalization <epsilon = {_EPSILON:f}> (x, z, w, b)",
    ),
    Formula(
        "bias + gelu",
        "xb",
        lambda pk, x, b: pk.gelu(x + b),
        lambda torch, x, b: torch.nn.functional.gelu(x + b),
        lambda jax, x, b: jax.nn.gelu(x + b, approximate=False),
        "y = com.microsoft.BiasGelu (x, b)",
    ),
    Formula(
        "rms_norm",
        "xw",
        lambda pk, x, w: pk.rms_norm(x, w.shape, w, _EPSILON),
        lambda torch, x, w: torch.nn.functional.rms_norm(x, w.shape, w, _EPSILON),
        lambda jax, x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + _EPSILON) * w,
        "y = RMSNormalization (x, w)",
    ),
    Formula(
        "swiglu",
        "xz",
        lambda pk, x, z: pk.swiglu(x, z),
        lambda torch, x, z: torch.nn.functional.silu(x) * z,
        lambda jax, x, z: jax.nn.silu(x) * z,
        "gate = Sigmoid (x) silu = Mul (x, gate) y = Mul (silu, z)",
    ),
    Formula(
        "cross_entropy",
        "xt",
        lambda pk, x, t: pk.cross_entropy(x, t),
        lambda torch, x, t: torch.nn.functional.cross_entropy(x, t),
        lambda jax, x, t: (jax.nn.logsumexp(x, 1) - jax.numpy.take_along_axis(x, t[:, None], 1)[:, 0]).mean(),
        "y = SoftmaxCrossEntropyLoss (x, t)",
        lambda rows, columns: (),
    ),
    _mean("mean, last axis", 1),
    _mean("mean, first axis", 0),
    Formula(
        "a user's rule",
        "xz",
        _users_rule,
        _gated_norm,
        lambda jax, x, z: _gated_norm(jax.numpy, x, z),
        f"""gate = Tanh (z) gated = Mul (x, gate) square = Mul (gated, gated)
        axes = Constant <value = int64[1] {{1}}> () power = ReduceMean (square, axes)
        epsilon = Constant <value = float {{{_EPSILON:f}}}> () padded = Add (power, epsilon)
        scale = Sqrt (padded) y = Div (gated, scale)""",
    ),
]

_DROPOUT_NORM = Formula(
    "dropout + add + layer_norm",
    "xzwb",
    lambda pk, x, z, w, b: pk.layer_norm(pk.dropout(x, _DROP) + z, w.shape, w, b, _EPSILON),
    lambda torch, x, z, w, b: torch.nn.functional.layer_norm(torch.dropout(x, _DROP, True) + z, w.shape, w, b),
    lambda jax, x, z, w, b: _jax_dropout_norm(jax, x, z, w, b, x[0, 0].view("uint32")),  # a fixed key could be folded
    f"""ratio = Constant <value = float {{{_DROP}}}> () training = Constant <value = bool {{1}}> ()
    dropped = Dropout (x, ratio, training)
    y = com.microsoft.SkipLayerNormalization <epsilon = {_EPSILON:f}> (dropped, z, w, b)""",
)


@dataclass(frozen=True)
class Workload:
    """A formula at one size. With `backward`, it gives the gradient of each float operand after its result."""

    formula: Formula
    rows: int
    columns: int
    backward: bool
    is_symbolic: bool = False
    """Whether pirkit is not told the sizes. The peers always are."""

    def shape(self, letter: str) -> tuple[int, ...]:
        if letter == "g":  # the cotangent
            return self.formula.result(self.rows, self.columns)
        return (self.rows, self.columns) if letter in "xz" else (self.rows if letter == "t" else self.columns,)

    def array(self, letter: str) -> np.ndarray:
        if letter == "t":
            return np.random.default_rng(0).integers(self.columns, size=self.rows)
        return normal(self.shape(letter), seed=ord(letter))

    @property
    def feed(self) -> dict[str, np.ndarray]:
        return {letter: self.array(letter) for letter in self.formula.operands + "g" * self.backward}

    @property
    def floats(self) -> int:
        """How many operands have a gradient. They come first."""
        return len(self.formula.operands.removesuffix("t"))

    @property
    def bytes_moved(self) -> int:
        letters = (self.formula.operands + "g") * (1 + self.backward)
        return sum(4 * math.prod(self.shape(letter)) for letter in letters)

    def pirkit(self) -> Call:
        import pirkit as pk

        feed = self.feed
        with pk.Program() as prog:
            names = {self.rows: "rows", self.columns: "columns"} if self.is_symbolic else {}
            shapes = {letter: [names.get(size, size) for size in array.shape] for letter, array in feed.items()}
            inputs = {letter: prog.input(letter, shapes[letter], array.dtype) for letter, array in feed.items()}
            operands = [inputs[letter] for letter in self.formula.operands]
            y = self.formula.pirkit(pk, *operands)
            gradients = pk.grad(y, operands[: self.floats], inputs["g"]) if self.backward else []
            for position, result in enumerate([y, *gradients]):
                prog.output(f"y{position}", result)
        return pirkit_call(prog, feed)

    def onnxruntime(self) -> Call:
        feed = self.feed
        return onnxruntime_call(onnx_model(feed, self.formula.onnx), feed)

    def eager(self) -> Call:
        import torch

        def with_gradients(*tensors: Any) -> list[Any]:
            leaves = [tensor.requires_grad_() for tensor in tensors[: self.floats]]
            y = self.formula.torch(torch, *tensors[:-1])
            return [y, *torch.autograd.grad(y, leaves, tensors[-1])]

        function = with_gradients if self.backward else self._traceable(self.formula.torch, torch, None)
        return torch_call(function, list(self.feed.values()), gradients=self.backward)

    def inductor(self) -> Call:
        import torch

        function = self._traceable(self.formula.torch, torch, torch.func.vjp)
        return torch_call(inductor(function), list(self.feed.values()))

    def jax(self) -> Call:
        import jax

        return jax_call(self._traceable(self.formula.jax, jax, jax.vjp), list(self.feed.values()))

    def _traceable(self, formula: Callable[..., Any], library: Any, vjp: Any) -> Callable[..., list[Any]]:
        """Both passes as one function, so that a compiler can fuse across them."""
        floats = self.floats

        def with_gradients(*tensors: Any) -> list[Any]:
            y, pull_back = vjp(lambda *leaves: formula(library, *leaves, *tensors[floats:-1]), *tensors[:floats])
            return [y, *pull_back(tensors[-1])]

        return with_gradients if self.backward else lambda *tensors: [formula(library, *tensors)]

    def correlations(self, results: Any) -> list[float]:
        """Each library draws its own mask, so compare how the normalised result follows x and z on average."""
        (y,) = results
        w, b = self.array("w"), self.array("b")
        return [np.mean((y - b) * w * self.array(letter), dtype=np.float64) for letter in "xz"]

    def case(self, group: str, **details: Any) -> Case:
        setups = {name: getattr(self, name) for name in ("pirkit", "eager", "inductor", "jax", "onnxruntime")}
        if self.backward:
            del setups["onnxruntime"]  # it has no gradients
        name = f"{self.formula.name}, {self.rows}×{self.columns}, {'backward' if self.backward else 'forward'}"
        name += ", symbolic" * self.is_symbolic
        return Case(name, group, setups, bytes_moved=self.bytes_moved, **details)


_DROPOUT = Workload(_DROPOUT_NORM, *_SIZES[-1], backward=False)

CASES = [
    *(
        Workload(formula, *size, backward, is_symbolic).case(group, must_reach=0.9)
        for group, size, is_symbolic in [
            ("Small composites", _SIZES[0], False),
            ("Large composites", _SIZES[1], False),
            ("Large composites with symbolic sizes", _SIZES[1], True),
        ]
        for backward in (False, True)
        for formula in _FORMULAS
    ),
    _DROPOUT.case("Dropout", must_reach=3, digest=_DROPOUT.correlations, tolerance=5e-3),
]
