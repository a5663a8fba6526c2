"""The formulas by which each composite is recognised: its rule, and the other spellings of a built-in one."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

from passes.raising.canonical import ARITHMETIC, HOLE
from passes.raising.raiser import Raiser
from passes.raising.replacing import Accepts, Replacer
from passes.raising.spellings import EXAMPLES, GUARDS, SPELLINGS
from passes.raising.templates import Formula, Template
from pir import Program
from pir.composite import COMPOSITE_TABLE, Composite
from pir.rewrite import Transaction

_ALIASES = {
    "addmm", "baddbmm", "corrected_var", "label_smooth", "masked_fill", "mean_all", "scaled_dot_product_attention",
    "squared_l2_norm", "stanh",
}  # fmt: skip
"""These are raised only when named: what they would find has a more common name."""

_OF_A_FORMAT = frozenset({
    "block_sparse_bias", "causal_bias", "crop_and_resize", "decay_gate", "delta_decay", "dequantize_bits",
    "dequantize_cache", "dequantize_codebook", "dequantize_gguf", "dequantize_sums", "engram_gate", "extend_cache",
    "follow_beams", "gated_rms_norm", "gather_dequantized", "integer_matmul", "mark_ids", "merge_streams",
    "nearest_by_scale", "nearest_by_step", "pack_codes", "pack_sequences", "packed_causal_conv1d", "pad_sequences",
    "padding_bias", "quantize_cache", "quantized_add", "quantizing_lstm", "ragged_attention", "remainder_by_fmod",
    "remove_zero_point", "requantize", "reverse_sequences", "round_to_decimals", "route_by_groups", "routed_experts",
    "safe_softmax", "shrink", "stream_rms_norm", "unpack_codes", "update_streams", "warping_path", "write_cache",
})  # fmt: skip
"""So are these, which only a front end calls."""

_NUMERICAL = frozenset(
    f"prim_rules.{name}"
    for name in ("complex_functions", "factorizations", "floats", "frequencies", "gamma", "special")
)
"""These families are numerical methods, most of them loops. They are slow to trace, and no exporter spells them so."""

_BUILT_IN: dict[str, Formula] = {}


def raiser_for(
    prog: Program,
    names: Collection[str] | None,
    literals: Collection[str],
    edits: Transaction,
    accepts: Accepts = lambda new, covered: True,
) -> Raiser:
    """`literals` are the weights that may be taken for constants, unless a run can change them."""
    changing = {*prog.updates, *prog.feedable}
    weights = {
        value: functools.cache(functools.partial(prog.state.__getitem__, name))
        for name, value in {**prog.parameters, **prog.buffers}.items()
        if name in literals and name not in changing
    }
    unnamed = _ALIASES | _OF_A_FORMAT
    wanted = [name for name in COMPOSITE_TABLE if (name not in unnamed if names is None else name in names)]
    formulas = [formula for name in wanted for formula in _formulas(COMPOSITE_TABLE[name])]
    return Raiser(formulas, lambda each: names is not None or not _is_trivial(each), weights, Replacer(edits, accepts))


def _formulas(composite: Composite) -> Iterator[Formula]:
    name = composite.name
    if not composite.is_built_in:  # it may read anything, so nothing is remembered of it
        yield Formula(name, composite)
        return
    if composite.rule.__module__ in _NUMERICAL:
        return
    if name not in _BUILT_IN or _BUILT_IN[name].rule is not composite:
        _BUILT_IN[name] = Formula(name, composite, GUARDS.get(name), EXAMPLES.get(name, ()))
    yield _BUILT_IN[name]
    yield from SPELLINGS.get(name, ())


def _is_trivial(template: Template) -> bool:
    """Whether a built-in rule is here only a product, or a multiply-add. Those are raised only when they are named."""
    outline = template.outline
    root, cut = outline.root, outline.cuts[outline.root]
    is_affine = [leaf.kind for leaf in cut.leaves] == [HOLE] and cut.monomials <= {(), (0,)}
    is_one_op = root.kind in ("matmul", *ARITHMETIC) and {x.kind for x in root.operands} == {HOLE}
    return template.formula.rule.is_built_in and (is_affine or (is_one_op and len(outline.holes) > 1))
