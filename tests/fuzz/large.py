"""What a compiled network must agree with: PyTorch in float64, and itself on another number of threads."""

import numpy as np
import torch

import pirkit as pk

_TOLERANCES = {"float32": 2e-5, "float64": 1e-11}
_ROUNDING_MARGIN = 8


def compiled_network(network):
    alone, together = (pk.compile(network.program, threads=threads) for threads in (1, 2))
    for run, feed in enumerate(network.feeds):
        actual, threaded, wanted = alone(feed), together(feed), network.reference(run, torch.float64)
        assert list(actual) == list(wanted)
        for name, right in wanted.items():
            assert actual[name].shape == right.shape, name
            error, allowed = _distance(actual[name], right), _TOLERANCES[network.dtype] * np.abs(right).max(initial=1)
            if not error <= allowed and network.dtype == "float32":
                # Where terms cancel, the result does not show how large they were. PyTorch's own rounding does.
                allowed += _ROUNDING_MARGIN * _distance(network.reference(run, torch.float32)[name], right)
            assert error <= allowed, f"{name} of run {run} is off by {error:.3g}, where {allowed:.3g} is allowed"
            assert threaded[name].tobytes() == actual[name].tobytes(), f"{name} of run {run} depends on the threads"


def _distance(a, b):
    return np.abs(a - b).max(initial=0)
