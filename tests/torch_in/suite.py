"""Each row of the table against eager PyTorch, on the calls that PyTorch's own OpInfo samples lead to.

python -m tests.torch_in.suite [--ops NAME ...] [--compiled] [--table docs/pytorch-support.md]
"""

import argparse
import contextlib
import random
import sys
import warnings
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import pirkit as pk
from pirkit.formats.torch_import.tensors import DTYPES
from tests.torch_in.further_calls import further_calls
from tests.torch_in.recorded_calls import calls_of, through_table
from tests.torch_in.support_table import support_table

FEW_DTYPES = (torch.float32, torch.int64)
MANY_DTYPES = (*FEW_DTYPES, torch.float64, torch.bfloat16, torch.bool, torch.uint8)
# Of the result's scale. Eager rounds bfloat16 after each step of a formula, and pirkit only at its end.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


class Outcome(NamedTuple):
    call: object
    verdict: str
    detail: str = ""


def sampled_calls(dtypes, samples_each, infos=None):
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    for info in op_db:
        if infos is None or info.name in infos:
            for dtype in (dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")):
                backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
                with warnings.catch_warnings(action="ignore"):
                    samples = list(islice(info.sample_inputs("cpu", dtype, backward, set_seed=False), 400))
                for sample in random.Random(0).sample(samples, min(samples_each, len(samples))):
                    for is_backward in {False, backward}:
                        with contextlib.suppress(Exception):  # some need a GPU, or do not run under a dispatch mode
                            yield from calls_of(info, sample.input, *sample.args, backward=is_backward, **sample.kwargs)


def chosen_calls(dtypes, samples_each, calls_each):
    """For each op, up to `calls_each` calls that differ in their shapes, dtypes or attributes."""
    by_op = defaultdict(dict)
    for call in (*further_calls(), *sampled_calls(dtypes, samples_each)):
        if all(map(_is_held, tree_leaves((call.args, call.kwargs, call.result)))):
            by_op[call.op].setdefault(str(call), call)
    pick = random.Random(0).sample
    return {op: pick(list(calls.values()), min(calls_each, len(calls))) for op, calls in by_op.items()}


def _is_held(value):
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, complex)
    return value.dtype in DTYPES and value.layout == torch.strided and not value.is_nested


def outcome(call, run=pk.interpret):
    try:
        for found, expected in through_table(call, run):
            _compare(call, torch.as_tensor(found), torch.as_tensor(expected))
    except pk.PirError as error:
        return Outcome(call, "refused", str(error))
    except Exception as error:
        return Outcome(call, "failed", f"{type(error).__name__}: {error}")
    return Outcome(call, "passed")


def _compare(call, found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if has_no_fixed_values(call):
        return
    tensors = [x for x in tree_leaves((call.args, expected)) if isinstance(x, torch.Tensor)]
    tolerance = max(TOLERANCES.get(x.dtype, 0) for x in tensors) if expected.is_floating_point() else 0
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True)


def has_no_fixed_values(call):
    if call.op._opname == "scaled_dot_product_attention":
        return bool(call.args[4] if len(call.args) > 4 else 0)
    if call.op._opname in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return False
    return torch.Tag.nondeterministic_seeded in call.op.tags or "empty" in call.op._opname


def compiled(prog, feed):
    return pk.compile(prog)(feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", help="only these, such as aten.add.Tensor")
    parser.add_argument("--compiled", action="store_true", help="run on kernels instead of the interpreter")
    parser.add_argument("--calls", type=int, default=60, help="the most for one op")
    parser.add_argument("--table", type=Path, help="write the page of supported ops")
    options = parser.parse_args()
    chosen = chosen_calls(MANY_DTYPES, 12, options.calls)
    calls = [call for op, each in chosen.items() if not options.ops or str(op) in options.ops for call in each]
    outcomes = [outcome(call, compiled if options.compiled else pk.interpret) for call in calls]
    for each in outcomes:
        if each.verdict != "passed":
            print(each.verdict, each.call, " ".join(each.detail.split())[:300])
    counts = Counter(each.verdict for each in outcomes)
    print(dict(counts))
    if options.table:
        options.table.write_text(support_table(outcomes), "utf-8")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
