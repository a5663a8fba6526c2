"""Each converter against eager PyTorch, on the calls that PyTorch's own OpInfo samples lead to.

python -m tests.torch_in.suite [--ops NAME ...] [--compiled] [--table docs/pytorch-support.md]
"""

import argparse
import contextlib
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pirkit as pk
from pirkit.formats.torch_import.table import CONVERTERS, aten_op
from pirkit.formats.torch_import.tensors import DTYPES
from tests.torch_in.further_calls import further_calls
from tests.torch_in.recorded_calls import calls_of, through_table
from tests.torch_in.support_table import support_table

DTYPES_TRIED = (torch.float32, torch.int64, torch.float64, torch.bfloat16, torch.bool, torch.uint8)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}
"""Of the result's scale."""
REFUSALS = {
    "epsilon must be at least 0": "a normalisation with a negative `eps`",
    "divisor_override must be more than 0": "average pooling with a negative `divisor_override`",
    r"(avg_pool|_transpose)\w*: the input must be a floating": "average pooling or transposed convolution of ints",
    "resize with align_corners": "an antialiased resize with `align_corners`, to size 1 or on dynamic sizes",
}
"""Any other refusal counts as a failure."""
LONG_TAIL = ("complex_numbers", "frequencies", "linear_algebra", "special")
"""The families of converters that opinfo.py checks instead, whole: only some of their results are specified."""
_LONG_TAIL_OPS = {op for op, function in CONVERTERS.items() if function.__module__.rpartition(".")[2] in LONG_TAIL}
_LONG_TAIL_OPS |= set(map(aten_op, ("_trilinear", "addbmm", "index_reduce", "nonzero_static", "put")))
LARGEST_SAMPLE = 10_000


class Outcome(NamedTuple):
    call: object
    verdict: str
    detail: str = ""


def sampled_calls(dtypes, samples_each):
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    for info in op_db:
        if info.name.startswith(("fft.", "linalg.", "special.", "signal.", "masked.")) and "norm" not in info.name:
            continue  # they only repeat other calls, or have no converter
        supported = [dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")]
        for dtype in supported or [torch.int64]:
            backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            with warnings.catch_warnings(action="ignore"):
                samples = list(islice(info.sample_inputs("cpu", dtype, backward, set_seed=False), 20 * samples_each))
            samples = [each for each in samples if _are_small_and_held((each.input, each.args))]
            for sample in random.Random(0).sample(samples, min(samples_each, len(samples))):
                for is_backward in {False, backward}:
                    with contextlib.suppress(Exception):  # some need a GPU, or do not run under a dispatch mode
                        yield from calls_of(info, sample.input, *sample.args, backward=is_backward, **sample.kwargs)


def chosen_calls(dtypes, samples_each, calls_each):
    """The further calls, and for each op up to `calls_each` that differ in their shapes, dtypes or attributes."""
    by_op = defaultdict(dict)
    for call in sampled_calls(dtypes, samples_each):
        is_held = _are_small_and_held((call.args, call.kwargs, call.result))
        if is_held and call.op not in _LONG_TAIL_OPS and _is_well_posed(call):
            by_op[call.op].setdefault(str(call), call)
    pick = random.Random(0).sample
    picked = [call for calls in by_op.values() for call in pick(list(calls.values()), min(calls_each, len(calls)))]
    return [*further_calls(), *picked]


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _are_small_and_held(values):
    return not any(isinstance(value, complex) for value in tree_leaves(values)) and all(
        x.dtype in DTYPES and x.layout == torch.strided and not x.is_nested and x.numel() <= LARGEST_SAMPLE
        for x in _tensors(values)
    )


def _is_well_posed(call):
    """A recorded operand is a copy, without the memory around it. And no outcome of probability 0 can be drawn."""
    match call.op._opname, call.args:
        case "as_strided", (x, sizes, strides, *offset):
            last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            return last + sum(filter(None, offset)) < x.numel()
        case "multinomial", (x, *_):
            return bool(x.all())
    return True


def outcome(call, run=pk.interpret):
    try:
        pairs = [(torch.as_tensor(a), torch.as_tensor(b)) for a, b in through_table(call, run)]
        for found, expected in pairs:
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        try:
            _compare(call, pairs)
        except AssertionError:  # eager's own rounding may be the larger error
            wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, call[1:3])
            exact = _tensors(call.op(*wide[0], **wide[1]))
            _compare(call, [(found, y.to(found.dtype)) for (found, _), y in zip(pairs, exact, strict=True)])
    except Exception as error:
        is_known = isinstance(error, pk.PirError) and any(re.search(text, str(error)) for text in REFUSALS)
        return Outcome(call, "refused" if is_known else "failed", f"{type(error).__name__}: {error}")
    return Outcome(call, "passed")


def _compare(call, pairs):
    for found, expected in _specified(call, pairs):
        if expected.is_floating_point():
            scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
            tolerance = max(TOLERANCES.get(x.dtype, 0) for x in _tensors((call.args, expected))) * max(scale, 1)
        else:  # PyTorch resizes bytes in fixed point
            tolerance = int(re.search("upsample_(bi|tri)?(linear|cubic)", call.op._opname) is not None)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, equal_nan=True)


def _specified(call, pairs):
    """What PyTorch promises of the results: not a draw, unwritten memory, the order of ties or a kernel's scratch."""
    name, names = call.op._opname, (parameter.name for parameter in call.op._schema.arguments)
    arguments = dict(zip(names, call.args, strict=False)) | call.kwargs
    if name in ("sort", "topk") and not arguments.get("stable"):
        (values, expected), (positions, _) = pairs
        x, axis = call.args[0], arguments.get("dim", -1)
        if not arguments.get("sorted", True):
            expected = expected.sort(axis, arguments.get("largest", True)).values
        return [(values, expected), (x.gather(axis, positions), expected)]
    if name.startswith("_embedding_bag") and "backward" not in name:
        return pairs[:1]
    if name in ("scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"):
        return [] if arguments.get("dropout_p") or arguments.get("dropout") else pairs
    if name == "native_dropout" and (not arguments["train"] or arguments["p"] == 1):
        return pairs
    return [] if torch.Tag.nondeterministic_seeded in call.op.tags or "empty" in name else pairs


def compiled(prog, feed):
    return pk.compile(prog)(feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", help="only these, such as aten.add.Tensor")
    parser.add_argument("--compiled", action="store_true", help="run on kernels instead of the interpreter")
    parser.add_argument("--calls", type=int, default=60, help="the most for one op")
    parser.add_argument("--table", type=Path, help="write the page of supported ops")
    options = parser.parse_args()
    calls = chosen_calls(DTYPES_TRIED, 12, options.calls)
    calls = [call for call in calls if not options.ops or str(call.op) in options.ops]
    outcomes = [outcome(call, compiled if options.compiled else pk.interpret) for call in calls]
    for each in outcomes:
        if each.verdict == "failed":
            print(each.call, " ".join(each.detail.split())[:300])
    counts = Counter(each.verdict for each in outcomes)
    print(dict(counts))
    if options.table:
        options.table.write_text(support_table(outcomes, REFUSALS.values()), "utf-8")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
