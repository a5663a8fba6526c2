"""Comparing a function of torch tensors with the program that it was made of."""

import numpy as np
import torch

import pirkit as pk
from pir import dtypes
from pirkit.formats.torch_import.tensors import adopted, copied

TOLERANCES = {dtypes.FLOAT64: 1e-8, dtypes.FLOAT32: 1e-4, dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}


def as_tensor(array):
    return adopted(np.array(array, dtypes.widened(array.dtype)))


def assert_same(tensor, expected, tolerance=None):
    found, expected = copied(tensor), expected.astype(dtypes.widened(expected.dtype))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in TOLERANCES:
        return np.testing.assert_array_equal(found, expected)
    found, expected, tolerance = found.astype(float), expected.astype(float), tolerance or TOLERANCES[found.dtype]
    np.testing.assert_allclose(
        found, expected, tolerance, tolerance * abs(expected[np.isfinite(expected)]).max(initial=1)
    )


def assert_module_follows(prog, feed, wrap=lambda module, inputs: module, gradients=True):
    assert_follows_program(prog, feed, lambda inputs: wrap(pk.to_torch(prog), inputs), gradients)


def assert_follows_program(prog, feed, function_for, gradients=True):
    """In its results, and in their gradient with respect to the inputs."""
    reference = prog.clone()
    ys = {name: y for name, y in reference.outputs.items() if y.dtype in dtypes.FLOATS}
    xs = {name: x for name, x in reference.inputs.items() if x.dtype in dtypes.FLOATS and ys and gradients}
    if xs:
        with reference:
            loss = sum((pk.sin(pk.Tensor(y).astype("float64")).sum() for y in ys.values()), start=0)
            for name, gradient in zip(xs, pk.grad(loss, xs), strict=True):
                reference.output(f"d {name}", gradient)
    expected = pk.interpret(reference, feed)
    tolerance = max((TOLERANCES.get(x.dtype, 0) for x in (*xs.values(), *ys.values())), default=0)
    inputs = {name: as_tensor(feed[name]).requires_grad_(name in xs) for name in prog.inputs}
    results = function_for(tuple(inputs.values()))(*inputs.values())
    results = dict(zip(prog.outputs, results if isinstance(results, tuple) else [results], strict=True))
    for name, y in results.items():
        assert_same(y, expected[name], tolerance)
    loss = sum((results[name].double().sin().sum() for name in ys), start=torch.zeros((), requires_grad=True))
    found = torch.autograd.grad(loss, [inputs[name] for name in xs], materialize_grads=True) if xs else ()
    for name, gradient in zip(xs, found, strict=True):
        assert_same(gradient, expected[f"d {name}"], tolerance)
