"""The page docs/pytorch-support.md, from the outcomes of the recorded calls."""

import textwrap
from collections import Counter, defaultdict

import torch

from pirkit.formats.torch_import.table import CONVERTERS, aten_op

COMMAND = "python -m tests.torch_in.suite --table docs/pytorch-support.md"
COMPLEX = ("_fft_r2c.default", "_fft_c2r.default")
# PyTorch replaces an op that writes to its operands before a backend sees it. test_converters.py compiles these.
MADE_FUNCTIONAL = {
    "atan2.out": "atan2.default",
    "resize_.default": "resize.default",
    "_native_batch_norm_legit.default": "_native_batch_norm_legit_functional.default",
}


def name_of(op):
    return str(op).removeprefix("aten.")


def core_names():
    """Of the ops tagged `core`, without those that take or give only complex numbers."""
    ops = (aten_op(name[6:]) for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return sorted({name_of(op) for op in ops if torch.Tag.core in op.tags} - set(COMPLEX))


def support_table(outcomes, refusals):
    verdicts = defaultdict(Counter)
    for outcome in outcomes:
        verdicts[name_of(outcome.call.op)][outcome.verdict] += 1
    core, total = core_names(), sum(verdicts.values(), Counter())
    tallies = {name: verdicts[MADE_FUNCTIONAL.get(name, name)] for name in core}
    supported = [name for name, tally in tallies.items() if tally["passed"] and not tally["failed"]]
    converted = {name_of(op) for op in CONVERTERS if getattr(op, "namespace", None) == "aten"}
    others = sorted({name.split(".")[0] for name in converted} - {name.split(".")[0] for name in core})
    lines = [
        "# PyTorch support",
        "",
        f"PyTorch {torch.__version__.partition('+')[0]} has {len(core)} Core ATen ops on real dtypes, and pirkit "
        f"supports {len(supported)}. `_fft_r2c` and `_fft_c2r` are complex,",
        "and only `from_torch` takes them. [PyTorch](pytorch.md) says how to use the front end.",
        "",
        "Each op is compared with eager PyTorch, mostly on the calls that PyTorch's own OpInfo samples lead to,",
        f"forward and backward, in float32, float64, bfloat16, int64, uint8 and bool. Of {total.total():,} calls on",
        f"the interpreter, {total['passed']:,} match, {total['refused']} are refused and {total['failed']} differ.",
        "",
        "A float matches within 1e-5 of the result's scale (1e-9 in float64, 2e-2 in bfloat16), of eager's result or",
        "of eager's in float64. Integers are equal, but for resized uint8 images, which may differ by 1. Of random and",
        "`empty` ops only shapes and dtypes are compared here. This command runs the calls and writes this page:",
        "",
        f"```sh\n{COMMAND}\n```",
        "",
        "## Calls that are refused",
        "",
        "`torch.compile` runs these in PyTorch.",
        "",
        *(f"- {reason}" for reason in refusals),
        "",
        "## Core ATen",
        "",
        "| op | calls that match |",
        "| --- | --- |",
    ]
    for name, tally in tallies.items():
        through = f", as `{MADE_FUNCTIONAL[name].removesuffix('.default')}`" if name in MADE_FUNCTIONAL else ""
        lines.append(f"| `{name.removesuffix('.default')}` | {tally['passed']} of {tally.total()}{through} |")
    lines += [
        "",
        "## Beyond Core ATen",
        "",
        "These reach pirkit whole too. PyTorch decomposes most other ops into the ones on this page.",
        "",
        textwrap.fill(", ".join(f"`{name}`" for name in others), 120),
    ]
    return "\n".join(lines) + "\n"
