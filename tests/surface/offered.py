"""What pirkit offers its users, read from the code."""

import argparse
import inspect
import re
from pathlib import Path

import pirkit as pk
from passes.legalize.report import LegalizeReport
from passes.lowering import LoweringReport
from passes.raising import RaisingReport
from passes.rewriting import RewriteReport
from passes.sharding.plan import Collective, ShardingPlan
from pir.rewrite import Rewrite
from pir.state import State
from pirkit.backend.executable import Executable
from pirkit.capture.function import StaticFunction
from pirkit.check.report import Comparison
from pirkit.cli import _parser
from pirkit.formats.onnx_export import write_onnx

ROOT = Path(__file__).parents[2]
PACKAGES = ("pir", "prim_rules", "passes", "pirkit")

MEMBERS = {
    pk.Program: "input parameter buffer update output inputs parameters buffers outputs updates state seed clone "
    "op_counts blocks walk",
    pk.Tensor: "value inplace_version copy numpy item tolist shape ndim size dtype T astype reshape transpose "
    "swapaxes squeeze ravel flatten clip cumsum sum prod mean max min argmax argmin any all",
    pk.Value: "shape dtype type op block users uses replace_uses",
    pk.Operation: "name operands results result attributes regions location block replace_with set_operand erase",
    pk.Block: "arguments ops results parent walk",
    pk.PassManager: "run",
    pk.Layer: "forward create_parameter register_buffer parameters state_dict set_state_dict train eval training "
    "gradient_checkpointing",
    pk.ProcessMesh: "shape ndim dim_names process_ids",
    pk.Shard: "dim",
    State: "update local",
    Executable: "__call__ source peak_bytes",
    StaticFunction: "__call__ program explain state_dict set_state_dict",
    Comparison: "verdict ok reasons feed as_data",
    LoweringReport: "lowered left",
    Rewrite: "name exactness error_bound",
    RaisingReport: "raised built_in",
    RewriteReport: "applied approximations",
    LegalizeReport: "op_counts raised approximations overflows partitions left_out",
    pk.Target: "ops dtypes max_rank static_shapes",
    ShardingPlan: "placements state_bytes collectives replications",
    Collective: "kind dim_names nbytes sent description",
}
"""The supported members. A class's other members are pirkit's own, with or without an underscore."""

RETURNED = {
    "Program": [State],
    "compile": [Executable],
    "compare": [Comparison],
    "to_static": [StaticFunction],
    "to_prim": [LoweringReport],
    "rewrite": [Rewrite],
    "to_composite": [RaisingReport],
    "apply_rewrites": [RewriteReport],
    "legalize": [LegalizeReport],
    "sharding_plan": [ShardingPlan, Collective],
}
"""Classes that users get from a function or a class, and never name."""

_NOT_CONSTRUCTED = {pk.Value, pk.Operation, pk.Block, pk.PirError, *(cls for each in RETURNED.values() for cls in each)}


def call_of(name, item):
    """`name` with its arguments, if users call it. Annotations may change, and are left out."""
    if not callable(item) or item in _NOT_CONSTRUCTED:
        return name
    signature = inspect.signature(item)
    arguments = list(signature.parameters.values())
    if item is pk.save:  # it hands its options on
        arguments[2:] = filter(_is_option, inspect.signature(write_onnx).parameters.values())
    if item is getattr(pk.Tensor, method := name.rpartition(".")[2], None) and "kwargs" in signature.parameters:
        own = list(inspect.signature(getattr(pk, method)).parameters.values())[1:]  # it hands them on to the op
        arguments = [*own, *filter(_is_option, arguments)]
    bare = [each.replace(annotation=each.empty) for each in arguments if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def _is_option(argument):
    return argument.kind is argument.KEYWORD_ONLY


def members_of(cls):
    """Name -> its definition, or None for one that instances alone have. A member that is gone raises."""
    members = {name: getattr(cls, name, None) for name in MEMBERS.get(cls, "").split()}
    for name in members:
        if not hasattr(cls, name) and not re.search(rf"(self\.|^    ){name}\b", inspect.getsource(cls), re.MULTILINE):
            raise AttributeError(f"{cls.__name__} has lost its member {name}")
    return members


def command_arguments():
    """Command -> each of its arguments, as `--flag VALUE` or `VALUE`."""
    top = _parser()
    (commands,) = (action for action in top._actions if isinstance(action, argparse._SubParsersAction))
    return {
        parser.prog: [_usage(action) for action in parser._actions if action is not commands and action.dest != "help"]
        for parser in (top, *commands.choices.values())
    }


def _usage(action):
    value = action.metavar or action.dest.upper()
    words = [", ".join(action.option_strings), {0: "", "?": f"[{value}]"}.get(action.nargs, value)]
    if action.option_strings and action.required:
        words.append("(required)")
    if isinstance(action, argparse._AppendAction):
        words.append("(repeatable)")
    return " ".join(filter(None, words))


def environment_variables():
    sources = (path.read_text("utf-8") for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return sorted({name for source in sources for name in re.findall(r'"(PIRKIT_\w+)"', source)})
