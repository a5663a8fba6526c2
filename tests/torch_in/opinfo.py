"""PyTorch's OpInfo table through `from_torch`, against eager.

python -m tests.torch_in.opinfo [--ops REGEX] [--samples N] [--gradients] [--dtype complex64]
"""

import argparse
import random
import re
import sys
import warnings
from collections import defaultdict
from itertools import islice

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pirkit as pk
from pir.errors import TraceError, UnsupportedError
from pirkit.formats.torch_import.tensors import copied

VERDICTS = ("wrong", "refused", "match", "untraceable")
"""An op has the first that one of its samples has."""
_UNSPECIFIED = re.compile(
    r"empty|rand|normal$|normal\.|dropout|bernoulli|multinomial|uniform|cauchy|exponential$|geometric|rrelu"
)
"""Only shapes and dtypes are compared."""


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def _tensors(values):
    numbers = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor | int | float))
    return [torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in numbers]


def assert_matches(function, *tensors, dynamic_shapes=None, gradients=False, values=True, tolerance=1e-4):
    """`tolerance` is a share of each element, and a tenth of it of the largest. Gives the Program."""
    prog = pk.from_torch(FunctionModule(function), tensors, dynamic_shapes=dynamic_shapes)
    leaves = [x.detach().clone().requires_grad_(gradients and x.requires_grad) for x in tensors]
    expected, names = _tensors(function(*leaves)), [name for name in prog.outputs if not name.endswith(".updated")]
    feed = dict(zip(prog.inputs, map(copied, tensors), strict=True))
    if differentiable := [(name, y) for name, y in zip(names, expected, strict=True) if y.requires_grad]:
        wanted = {name: x for name, x in zip(prog.inputs, leaves, strict=True) if x.requires_grad}
        weights = [torch.randn_like(y) for _, y in differentiable]
        expected += torch.autograd.grad(
            [y for _, y in differentiable], [*wanted.values()], weights, materialize_grads=True
        )
        with prog:
            terms = zip(differentiable, weights, strict=True)
            loss = sum((pk.Tensor(prog.outputs[name]) * copied(weight)).sum() for (name, _), weight in terms)
            for name, gradient in zip(wanted, pk.grad(loss, [pk.Tensor(prog.inputs[x]) for x in wanted]), strict=True):
                names.append(f"d_{name}")
                prog.output(names[-1], gradient)
    found = pk.interpret(prog, feed)
    for name, y in zip(names, map(copied, expected), strict=True):
        assert (found[name].dtype, found[name].shape) == (y.dtype, y.shape), name
        if values:
            ours, theirs = found[name].astype(np.float64), y.astype(np.float64)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10 * scale, err_msg=name)
    return prog


def _drops_attention(info, sample):
    return "attention" in info.name and bool(sample.kwargs.get("training") or sample.kwargs.get("dropout_p"))


def verdict(info, sample, gradients):
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        x, args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        return info(x, *args, **kwargs)

    try:
        function(*(x.detach().clone() for x in leaves if torch.is_tensor(x)))
    except Exception as error:
        return "untraceable", str(error)
    try:
        tensors = filter(torch.is_tensor, leaves)
        is_specified = not (_UNSPECIFIED.search(info.full_name) or _drops_attention(info, sample))
        assert_matches(function, *tensors, gradients=gradients, values=is_specified)
    except Exception as error:
        kind = {TraceError: "untraceable", UnsupportedError: "refused"}.get(type(error), "wrong")
        return kind, f"{type(error).__name__}: {error}"
    return "match", ""


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="", help="only those whose name this finds")
    parser.add_argument("--samples", type=int, default=3, help="the most for one op")
    parser.add_argument("--gradients", action="store_true", help="compare pk.grad with autograd too")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = defaultdict(list)
    for info in op_db:
        if info.supports_dtype(options.dtype, "cpu") and re.search(options.ops, info.full_name):
            torch.manual_seed(0)
            gradients = options.gradients and info.supports_autograd
            samples = list(islice(info.sample_inputs("cpu", options.dtype, gradients, set_seed=False), 200))
            chosen = random.Random(0).sample(samples, min(options.samples, len(samples)))
            outcomes = [verdict(info, sample, gradients) for sample in chosen]
            kind, detail = min(outcomes, key=lambda each: VERDICTS.index(each[0]), default=("untraceable", ""))
            names[kind].append(info.full_name)
            print(kind, info.full_name, " ".join(detail.split())[:260], flush=True)
    print({kind: len(names[kind]) for kind in VERDICTS})
    return 1 if names["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
