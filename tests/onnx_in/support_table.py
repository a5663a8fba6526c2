"""The page docs/onnx-support.md, from the outcomes of ONNX's node cases."""

import textwrap
from collections import Counter

import onnx

from pirkit.formats.onnx_import.standard_bodies import has_standard_body
from pirkit.formats.onnx_import.table import find_converter
from pirkit.formats.onnx_schemas import NEWEST_OPSET, OLDEST_OPSET, find_schema
from pirkit.formats.onnxruntime_ops import DOMAIN, MS, RETIRED, RMS_NORM, SIGNATURES

COMMAND = "python -m tests.onnx_in.suite --compiled --processes 2 --table docs/onnx-support.md"
MEANINGS = {
    "passed": "match at the suite's tolerances",
    "rounded": "miss the stored result by its own rounding errors: pirkit's result is within the tolerances of ONNX's\n"
    "  reference evaluator in float64, and closer to it than the stored one",
    "disputed": "gives onnxruntime's result, where the stored one departs from the standard's text",
    "refused": "are refused by name, with a `PirError`",
    "random": "expect NumPy's own random stream, so only their shapes and dtypes are compared",
    "failed": "are wrong",
}


def support_table(cases, outcomes, compiled):
    counts = Counter(outcome.verdict for outcome in outcomes)
    results = list(zip(cases, outcomes, strict=True))
    lines = [
        "# ONNX support",
        "",
        f"Of the node cases in onnx {onnx.__version__}, {len(cases):,} are in the default domain and have only tensors",
        "of pirkit's dtypes. That counts int4 and float8, but leaves out bfloat16.",
        f"On {'compiled kernels' if compiled else 'the interpreter'}:",
        "",
        *(f"- {counts[verdict]:,} {meaning}" for verdict, meaning in MEANINGS.items() if counts[verdict]),
        "",
        "This command runs them and writes this page. [ONNX import](onnx-import.md) has the limits.",
        "",
        f"```sh\n{COMMAND}\n```",
        "",
        "## Cases that do not match",
        "",
        "| case | outcome | why |",
        "| --- | --- | --- |",
        *(
            f"| `{case.name}` | {outcome.verdict} | {_reason(outcome)} |"
            for case, outcome in results
            if outcome.verdict in ("rounded", "disputed", "refused", "failed")
        ),
        "",
        "## Ops",
        "",
        "A case counts for each op in its main graph.",
        "",
        "| op | opsets | cases that match |",
        "| --- | --- | --- |",
    ]
    for op_type in sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}):
        verdicts = [outcome.verdict for case, outcome in results if op_type in case.op_types]
        tally = f"{verdicts.count('passed')} of {len(verdicts)}" if verdicts else "no case"
        lines.append(f"| {op_type} | {_opsets(op_type)} | {tally} |")
    return "\n".join(lines) + "\n" + onnxruntime_section()


def onnxruntime_section():
    names = ", ".join(name.removeprefix(MS) for name in sorted(SIGNATURES) if name.startswith(MS))
    text = (
        f"LayerNormalization in any opset, {RMS_NORM}, the standard's retired {', '.join(RETIRED)}, "
        f"and these of the domain `{DOMAIN}`: {names}. "
        "[ONNX import](onnx-import.md#onnxruntimes-ops) says how they lower."
    )
    return f"\n## onnxruntime's ops\n\n{textwrap.fill(text, 120, break_on_hyphens=False)}\n"


def _reason(outcome):
    return " ".join(outcome.detail.partition("\n\n")[0].partition("To supply")[0].split())[:200].replace("|", "/")


def _opsets(op_type):
    known = [
        opset
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1)
        if (schema := find_schema(op_type, opset)) and (find_converter(op_type, opset) or has_standard_body(schema))
    ]
    return "unsupported" if not known else f"{known[0]} to {known[-1]}" if len(known) > 1 else str(known[0])
