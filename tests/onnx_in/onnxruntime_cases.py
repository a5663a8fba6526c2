"""A node of each of onnxruntime's own ops, in the forms that its CPU kernels take."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from pirkit.formats.onnxruntime_ops import DOMAIN, RETIRED, RMS_NORM

rng = np.random.default_rng(0)


class Fed(NamedTuple):
    """An input of the model; any other array is an initializer. A letter names each axis, and "-" fixes it."""

    array: np.ndarray
    axes: str


class Case(NamedTuple):
    op_type: str
    inputs: tuple
    outputs: str
    """A "y" for each output, or "-" if it is omitted."""
    attributes: dict

    @property
    def feed(self):
        return {f"x{i}": x.array for i, x in enumerate(self.inputs) if isinstance(x, Fed)}

    def model(self, opset=17):
        declared, weights = [], []
        for i, x in enumerate(self.inputs):
            if isinstance(x, Fed):
                shape = [size if axis == "-" else axis for size, axis in zip(x.array.shape, x.axes, strict=True)]
                code = helper.np_dtype_to_tensor_dtype(x.array.dtype)
                declared.append(helper.make_tensor_value_info(f"x{i}", code, shape))
            elif x is not None:
                weights.append(numpy_helper.from_array(np.asarray(x), f"x{i}"))
        inputs = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        outputs = ["" if flag == "-" else f"y{i}" for i, flag in enumerate(self.outputs)]
        domain = "" if self.op_type in (RMS_NORM, "LayerNormalization", *RETIRED) else DOMAIN
        opset = min(opset, 9) if self.op_type in RETIRED else opset
        node = helper.make_node(self.op_type, inputs, outputs, "fused", domain=domain, **self.attributes)
        results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
        if self.op_type.endswith("MultiHeadAttention") and len(outputs) == 4:  # onnxruntime infers no type for scores
            results[-1].type.tensor_type.elem_type = TensorProto.FLOAT
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
        graph = helper.make_graph([node], "g", declared, results, weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


CASES = []


def case(op_type, *inputs, outputs="y", **attributes):
    CASES.append(Case(op_type, inputs, outputs, attributes))


def real(*shape, scale=1.0):
    return np.asarray(rng.standard_normal(shape) * scale, np.float32)


def codes(*shape, dtype="uint8", bound=None):
    """A `bound` on the weights keeps onnxruntime's sums of two products from saturating, as they do on AVX2."""
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if bound is None else (max(-bound, limits.min), bound)
    return np.asarray(rng.integers(low, high + 1, shape), dtype)


def scales(*shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


def int32(*values):
    return np.array(values, np.int32)


def tokens(size, length=3, batch=2, axis="s"):
    return Fed(real(batch, length, size), f"b{axis}-")


# Activations and norms
for op_type in ("Gelu", "FastGelu", "QuickGelu"):
    case(op_type, tokens(8))
case("QuickGelu", tokens(8), alpha=1.0)
case("FastGelu", tokens(8), real(8))
case("BiasGelu", tokens(8), real(8))
case(RMS_NORM, tokens(8), real(8))
case(RMS_NORM, Fed(real(2, 3, 8), "b--"), real(3, 8), outputs="yy", axis=1, epsilon=0.5)
case("SkipLayerNormalization", tokens(8), tokens(8), real(8))
case("SkipLayerNormalization", tokens(8), tokens(8), real(8), real(8), real(8), outputs="y--y", epsilon=0.1)
case("SkipLayerNormalization", tokens(8), Fed(real(3, 8), "s-"), real(8), real(8), outputs="yyyy")
case("SkipSimplifiedLayerNormalization", tokens(8), Fed(real(1, 3, 8), "cs-"), real(8), real(8), outputs="yyyy")
ids, segments, mask = (Fed(int32(*x), "bs") for x in ([[4, 0, 2]] * 2, [[0, 1, 1], [1, 0, 0]], [[1, 1, 1], [1, 1, 0]]))
case("EmbedLayerNormalization", ids, None, real(5, 8), real(6, 8), None, real(8), real(8), outputs="yy")
for places in (None, ids, Fed(int32([5, 1, 0]), "-s")):
    tables = real(5, 8), real(6, 8), real(2, 8), real(8), real(8)
    case("EmbedLayerNormalization", ids, segments, *tables, mask, places, outputs="yyy", epsilon=0.1)
tables = codes(5, 8), codes(6, 8), codes(2, 8), codes(8), codes(8)
case("QEmbedLayerNormalization", ids, segments, *tables, mask, *scales(5), *codes(5), outputs="yy")

# Products
image = Fed(real(2, 4, 5, 6), "b-hw")
case("FusedConv", image, real(3, 4, 2, 2), activation="Relu", strides=[2, 1], auto_pad="SAME_UPPER")
case("FusedConv", image, real(4, 2, 3, 3), real(4), image, activation="Tanh", pads=[1] * 4, group=2)
for name, given in {"Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.2]}.items():
    case("FusedConv", image, real(3, 4, 1, 1), real(3), activation=name, activation_params=given)
for name, given in {
    "Relu": {}, "Sigmoid": {}, "Softplus": {}, "Softsign": {}, "Elu": {"alpha": 0.5}, "LeakyRelu": {"alpha": 0.3},
    "ThresholdedRelu": {"alpha": 0.5}, "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
    "ScaledTanh": {"alpha": 2.0, "beta": 0.4}, "Selu": {"alpha": 1.5, "gamma": 0.7},
}.items():  # fmt: skip
    given = {f"activation_{key}": value for key, value in given.items()}
    case("FusedGemm", Fed(real(3, 4), "b-"), real(5, 4), real(5), transB=1, alpha=0.5, activation=name, **given)
case("FusedMatMul", tokens(4), tokens(4), transB=1, alpha=0.25)
case("FusedMatMul", Fed(real(3, 2, 4, 5), "sb--"), Fed(real(5, 2, 4, 6), "-b--"), transBatchA=1, transBatchB=1)
case(
    "FusedMatMul",
    Fed(real(3, 2, 4), "sb-"),
    Fed(real(5, 2, 3), "-bs"),
    transBatchA=1,
    transBatchB=1,
    transA=1,
    transB=1,
)
case("TransposeMatMul", tokens(4), tokens(5), transA=1)
for name, width in {"relu": 6, "gelu": 6, "silu": 6, "identity": 6, "swiglu": 12}.items():
    layers = real(4, width, 8), real(4, width), real(4, 8, 6), real(4, 8)
    gating = {"swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.7, "activation_beta": 1.0}
    options = {"activation_type": name, "normalize_routing_weights": int(len(name) > 4)} | (gating if width > 6 else {})
    case("MoE", tokens(8), Fed(real(6, 4), "t-"), *layers, k=2, **options)


# Attention
def cache(length, heads=2):
    return Fed(real(2, heads, length, 16), "b-p-")


def grouped(new, past, lengths, *more, total=None, packed=False, batch=2, outputs="yyy", **attributes):
    qkv = (tokens(128, new, batch), None, None) if packed else (tokens(size, new, batch) for size in (64, 32, 32))
    caches = (None if past is None else Fed(real(batch, 2, past, 16), "b-p-") for _ in "kv")
    if bits := attributes.get("kv_cache_bit_width"):
        caches = (Fed(codes(batch, 2, past, 2 * bits, dtype="int8" if bits == 8 else "uint8"), "b-p-") for _ in "kv")
    sizes = Fed(int32(*lengths) - 1, "b"), Fed(np.array(total or max(lengths), np.int32), "")
    case(
        "GroupQueryAttention", *qkv, *caches, *sizes, *more, outputs=outputs, num_heads=4, kv_num_heads=2, **attributes
    )


angles = real(9, 8), real(9, 8)
grouped(3, None, [3, 3])
grouped(4, 0, [4, 2], *angles, do_rotary=1, packed=True)
grouped(4, 6, [1, 4], *angles, do_rotary=1, rotary_interleaved=1, local_window_size=2)
grouped(1, 4, [5, 2], *angles, do_rotary=1, scale=0.1, softcap=0.5)
grouped(1, 7, [5, 3], local_window_size=3, smooth_softmax=1)
grouped(3, 2, [5], *angles, do_rotary=1, batch=1)
grouped(3, 2, [5], batch=1, causal=0)
grouped(1, 4, [5, 3], *angles, Fed(np.array([[7], [1]]), "bs"), Fed(real(2, 1, 1, 5), "b-st"), real(4), do_rotary=1)
grouped(3, 0, [3, 3], *angles, Fed(np.array([[2, 5, 4], [1, 0, 3]]), "bs"), do_rotary=1)
grouped(3, 6, [3, 2], None, None, None, Fed(real(1, 4, 3, 3), "c-st"), softcap=2.0)
grouped(2, 4, [3, 1], total=2)
sliding = {"sliding_window_cache": 1, "local_window_size": 3}
grouped(7, 5, [7, 7], *angles, do_rotary=1, **sliding)
grouped(2, 3, [8], batch=1, **sliding)
grouped(1, 5, [9, 4], *angles, None, Fed(real(1, 4, 1, 9), "c-st"), real(4), do_rotary=1, **sliding)
case("RotaryEmbedding", tokens(32), Fed(np.array([[0, 1, 2], [8, 3, 3]]), "bs"), *angles)
case("RotaryEmbedding", Fed(real(2, 2, 3, 16), "b-s-"), Fed(np.array([4]), "-"), *angles, interleaved=1)
case("RotaryEmbedding", tokens(48), np.array([2]), *angles, num_heads=2, rotary_embedding_dim=16)

masks = [
    None,
    mask,
    Fed(int32(3, 1), "b"),
    Fed(int32(3, 2, 1, 0), "m"),
    Fed(codes(2, 3, 3, dtype="int32", bound=1), "bss"),
]
for each in masks:
    case("Attention", tokens(8), real(8, 24), real(24), each, num_heads=2, mask_filter_value=-3.0)
    if each is not masks[3]:
        case("MultiHeadAttention", tokens(8), tokens(8), tokens(4), real(20), each, num_heads=2, scale=0.5)
case("Attention", tokens(8), real(8, 20), real(20), mask, num_heads=2, qkv_hidden_sizes=[8, 8, 4], unidirectional=1)
past, longer = Fed(real(2, 2, 2, 2, 4), "-b-p-"), Fed(int32([0, 1, 1, 1, 1], [1, 1, 1, 1, 0]), "bt")
bias = Fed(real(1, 2, 3, 5), "c-st")
case("Attention", tokens(8), real(8, 24), real(24), longer, past, outputs="yy", num_heads=2, unidirectional=1)
case("Attention", tokens(8), real(8, 24), real(24), mask, None, Fed(real(1, 2, 3, 3), "c-ss"), num_heads=2)
qkv = tokens(32), tokens(32), tokens(32)
case("MultiHeadAttention", *qkv, None, longer, bias, cache(2), cache(2), outputs="yyy", num_heads=2, unidirectional=1)
case("MultiHeadAttention", tokens(8), tokens(8, 5, axis="t"), tokens(8, 5, axis="t"), None, longer, num_heads=2)
case("MultiHeadAttention", tokens(32), cache(4), cache(4), real(96), num_heads=2)

# Packed weights: three blocks, of which the last is not full
for bits in (2, 4, 8):
    weight, zero_points = codes(5, 3, 2 * bits), codes(5, -(-3 * bits // 8))
    layout = {"K": 41, "N": 5, "bits": bits, "block_size": 16}
    case("MatMulNBits", tokens(41), weight, scales(5, 3), **layout)
    case("MatMulNBits", tokens(41), weight, scales(15), zero_points.ravel(), None, real(5), **layout)
    indices = Fed(np.array([[0, -1, 3], [4, 5, -6]]), "bs")
    for zero in (None, zero_points):
        case("GatherBlockQuantized", weight.reshape(5, -1), indices, scales(5, 3), zero, bits=bits, block_size=16)
for dtype, axes in (("int4", (0, 1)), ("uint4", (1, 0)), ("int4", (0, 0)), ("float8_e4m3fn", (0, 1))):
    table = real(20, 20, scale=3).astype(getattr(ml_dtypes, dtype))
    factor = np.moveaxis(scales(2, 20), 0, axes[1])
    zero = None if "float" in dtype else (factor * 200).astype(table.dtype)
    layout = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16}
    case("GatherBlockQuantized", table, Fed(int32([0, -1, 17], [4, 20, -6]), "bs"), factor, zero, **layout)
layout = {"K": 32, "N": 5, "block_size": 16}
case("MatMulNBits", Fed(real(32), "-"), codes(5, 2, 8), scales(5, 2), real(5, 2), **layout)
case("MatMulNBits", tokens(32), codes(5, 2, 8), scales(10), None, codes(32, bound=1).astype(np.int32), **layout)
case("MatMulNBits", tokens(32), codes(5, 0, 8), scales(0), None, None, real(5), **layout)


# Quantised activations
def quantized(*shape, axes, dtype="uint8"):
    return Fed(codes(*shape, dtype=dtype), axes), scales(), codes(dtype=dtype)


for dtype, columns in (("uint8", ()), ("int8", (24,))):
    (x, scale, zero), weight = quantized(2, 3, 8, axes="bs-"), codes(8, 24, dtype=dtype, bound=60)
    factor, offset = scales(*columns), codes(*columns, dtype=dtype, bound=3)
    case("MatMulIntegerToFloat", x, weight, scale, factor, zero, offset, real(24))
    case("DynamicQuantizeMatMul", tokens(8), weight, factor, offset, real(24))
    case("QAttention", x, weight, real(24), scale, factor, longer, zero, offset, past, outputs="yy", num_heads=2)
    rows, sums = quantized(3, 8, axes="b-"), codes(24, dtype="int32", bound=999)
    case("QGemm", *rows, weight, factor, offset, sums, alpha=0.5)
    case("QGemm", *rows, weight.T, factor, offset, sums, scales() * 9, codes(), transB=1)

    x, result = quantized(2, 3, 4, 5, axes="b-hw", dtype=dtype), (scales() * 2, codes(dtype=dtype, bound=60))
    other = quantized(3, 1, 5, axes="--w", dtype=dtype)
    for op_type in ("QLinearAdd", "QLinearMul"):
        case(op_type, *x, *other, *result)
    case("QLinearWhere", Fed(real(4, 1) > 0, "h-"), *x, *other, *result)
    case("QLinearConcat", *result, *x, *quantized(2, 1, 4, 5, axes="b-hw", dtype=dtype), axis=1)
    case("QLinearLeakyRelu", *x, *result, alpha=0.3)
    case("QLinearSigmoid", x[0], x[1], None, scales(), None)
    last = int(dtype == "int8")
    case("QLinearGlobalAveragePool", *x, *result, channels_last=last)
    window = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "strides": [2, 2]}
    case("QLinearAveragePool", *x, *result, channels_last=last, count_include_pad=last, **window)
    case("NhwcMaxPool", x[0], **window)
    for steps in (256, 255, 99.5):
        lowest = np.array(np.iinfo(dtype).min, dtype)
        case("QLinearSoftmax", *x, np.float32(1 / steps), lowest, axis=2, opset=11 + 2 * last)
    filters = codes(2, 5 if last else 3, 2, 2, dtype=dtype, bound=60), scales(2), np.zeros(2, dtype)
    case("QLinearConv", *x, *filters, scales() * 9, result[1], int32(99, -99), channels_last=last)
case("MatMulIntegerToFloat", quantized(2, 3, 8, axes="bs-")[0], codes(8, 4), scales(), scales())
case("QuantizeLinear", tokens(4), scales(4) / 999, codes(4, dtype="int16"), axis=2)
halves = np.float32(1 / 255), np.uint8(0), np.float32(2 / 255), np.uint8(3)  # every other sum is a tie
case("QLinearAdd", Fed(codes(64, bound=99), "n"), np.float32(2 / 255), np.uint8(9), Fed(codes(64), "n"), *halves)
case("QuantizeLinear", tokens(4), scales(), codes())
case("DequantizeLinear", Fed(codes(2, 3, dtype="uint16"), "b-"), scales(3), codes(3, dtype="uint16"), axis=1)

for codebook in (0, 1):
    layout = {"K": 17, "N": 17, "block_size": 16, "quant_type": codebook}
    case("MatMulBnb4", tokens(17), codes(145), real(19), **layout)
for bits, blocks in ((4, ()), (8, ()), (4, (2,)), (2, (2,))):
    first, second = (
        (codes(3, rows, 4 * bits), scales(3, rows, *blocks) / 2**bits * 16, real(3, rows)) for rows in (64, 32)
    )
    zero_points = (None, None, None, codes(3, 64, 1), codes(3, 32, 1)) if blocks else ()
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits, "k": 2}
    options |= {"block_size": 16, "normalize_routing_weights": 1} if blocks else {}
    case("QMoE", tokens(32), Fed(real(6, 3), "t-"), *first, *second, *zero_points, **options)
for direction, count, columns in (("forward", 1, ()), ("bidirectional", 2, (16,))):
    weights = codes(count, 5, 16, bound=120), codes(count, 4, 16, bound=120)
    parameters = [x for zero in (55, 65) for x in (scales(count, *columns), np.full((count, *columns), zero, np.uint8))]
    states = Fed(real(count, 2, 4), "-b-"), None, real(count, 12)
    inputs = Fed(real(3, 2, 5), "sb-"), *weights, real(count, 32), None, *states, *parameters
    case("DynamicQuantizeLSTM", *inputs, outputs="yyy", hidden_size=4, direction=direction)
for outputs, lengths in (("yyy", int32(1, 4, 0, 2)), ("-yy", int32(1, 4, 3, 2))):
    inputs = Fed(real(6, 4, 5), "sb-"), *weights, real(2, 32), Fed(lengths, "b"), Fed(real(2, 4, 4), "-b-"), None, None
    case("DynamicQuantizeLSTM", *inputs, *parameters, outputs=outputs, hidden_size=4, direction="bidirectional")

# Unusual forms
grouped(3, 2, [5], batch=1, local_window_size=0)
grouped(3, 2, [5], batch=1, softcap=-1.0)
for new in (1, 2):
    qkv = tokens(32, new), tokens(32, axis="t"), tokens(32, axis="t")
    case("MultiHeadAttention", *qkv, None, None, None, cache(2), cache(2), outputs="yyy", num_heads=2, unidirectional=1)
case("RotaryEmbedding", tokens(32), np.array([2]), *angles, num_heads=2, rotary_embedding_dim=8)
case("FusedGemm", Fed(real(3, 4), "b-"), real(4, 5), activation="Celu", activation_alpha=0.5)
given = {"activation_alpha": 0.5, "activation_beta": 2.0}
case("FusedGemm", Fed(real(3, 4), "b-"), real(4, 5), activation="ParametricSoftplus", **given)
case("DynamicQuantizeMatMul", Fed(real(8), "-"), codes(2, 8, 4), scales(2, 1, 4), codes(2, 1, 4))
window = {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1, "count_include_pad": 1}
case("QLinearAveragePool", *quantized(1, 4, 7, 6, axes="b-hw"), scales() * 2, codes(bound=99), **window)
case("MoE", tokens(8), Fed(real(6, 4).round(), "t-"), real(4, 8, 6), None, real(4, 6, 8), k=2)  # with ties
for bits in (4, 8):
    first, second = ((codes(3, rows, 4 * bits), scales(3, rows) / 2**bits * 16, None) for rows in (64, 32))
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
    zero_points = None, None, None, codes(3, 8 * bits), codes(3, 4 * bits)
    case("QMoE", tokens(32), Fed(real(6, 3).round(), "t-"), *first, *second, *zero_points, **options)

# Hybrid and multimodal language models
places = Fed(rng.integers(0, 9, (3, 2, 3)), "-bs")
case("MRotaryEmbedding", tokens(32), places, *angles, mrope_section=[2, 5, 1], num_heads=2, scale=0.5)
case("MRotaryEmbedding", Fed(real(2, 2, 3, 16), "b-s-"), places, *angles, mrope_section=[1, 4, 3], mrope_layout=1)
partial = {"num_heads": 2, "rotary_embedding_dim": 16, "interleaved": 1}
case("MRotaryEmbedding", tokens(48), places, *angles, mrope_section=[5, 2, 1], mrope_layout=1, **partial)
case("GatedAdd", tokens(8), tokens(8), tokens(1))
case("GatedRMSNorm", tokens(8), real(8), tokens(8), activation="sigmoid", epsilon=0.5)
case("GatedRMSNorm", tokens(8), real(4), tokens(8))
case("LinearAttentionGate", tokens(4), real(4), real(4))
case("LinearAttentionGate", tokens(4), real(4), real(4), tokens(4), outputs="yy")
sequences, states = (Fed(real(2, size, 2, 3), axes) for size, axes in ((5, "bs--"), (4, "b---")))
case("CausalConvWithState", sequences, real(6, 1, 3), None, states, outputs="yy", channels_last=1, dilation=2)
sequences, states = Fed(real(2, 6, 2), "b-s"), Fed(real(2, 6, 3), "b--")
case("CausalConvWithState", sequences, real(6, 1, 4), real(6), states, outputs="yy", activation="silu", ndim=1)
for update_rule, queries, keys, decays, rates in [
    ("linear", 4, 2, 0, 0), ("gated", 2, 2, 8, 0), ("delta", 1, 1, 0, 1), ("gated_delta", 1, 2, 2, 2),
]:  # fmt: skip
    gates = (Fed(real(2, 3, size, scale=0.3), "bs-") if size else None for size in (decays, rates))
    inputs = tokens(4 * queries), tokens(4 * keys), tokens(6), Fed(real(2, 2, 4, 3), "b---"), *gates
    case("LinearAttention", *inputs, outputs="yy", q_num_heads=queries, kv_num_heads=2, update_rule=update_rule)
for width, shape in ((0, (2, 3, 2, 4)), (2, (2, 3, 8))):
    streams = Fed(real(*shape), "bs--"[: len(shape)])
    for weight in (None, real(4), real(8), real(2, 4))[width : width + 2]:
        case("BranchwiseRMSNorm", streams, weight, num_branches=width, epsilon=0.1)
    for gates in (Fed(real(2, 3, 2, 1 + width // 2 * 3), "bs--"), tokens(2)):
        mixing = Fed(real(2, 3, 2, 2), "bs--") if gates.array.ndim == 3 else None
        case("HyperConnectionPreMix", streams, gates, num_branches=width, reduction_scale=0.5)
        case("HyperConnectionPostMix", streams, tokens(4), gates, mixing, num_branches=width)
case("HyperConnectionPreMix", tokens(8), tokens(8), num_branches=2)
streams = [Fed(real(2, 3, 2, 4), "bs--") for _ in "kq"]
case("EngramGate", *streams, tokens(4), *real(3, 2, 4), outputs="yy", epsilon=0.1)
case("ScaledSiLU", tokens(8), alpha=0.3)
case("ScaledSiLU", tokens(8), Fed(real(), ""), alpha=0.3)
case("MoEGroupRouter", Fed(real(3, 256) / 9, "t-"), real(6), real(6, 256), outputs="-yy", top_k=2)
case("MoEGroupRouter", tokens(8), real(8), outputs="-yy", top_k=2)
case("MoEGroupRouter", tokens(8), real(8), top_k=3, n_group=4, group_topk=3, router_sentinel=-5.0)
case("MoEGroupRouter", Fed(real(9, 12).round(), "t-"), np.zeros(12, "f"), top_k=3, n_group=3, topk_group=2)  # with ties
rows, offsets = Fed(real(7, 6), "t-"), Fed(int32(0, 4, 5, 7), "o")
case("VarlenCausalConvWithState", rows, real(6, 1, 2), offsets, None, Fed(real(3, 6, 1), "b--"), outputs="yy")
inputs = rows, real(6, 1, 3), offsets, real(6), Fed(real(3, 6, 4), "b--")
case("VarlenCausalConvWithState", *inputs, outputs="yy", activation="silu", dilation=2)
for shape, axes, more, bias, attributes in [
    ((3, 2), "bs", (), (), {"update_rule": "gated"}),
    ((6,), "t", (), (), {"update_rule": "linear", "scale": 0.5}),
    ((6,), "t", (4,), (4, 4), {"gate_activation": "kda", "gate_lower_bound": -2.0, "qk_l2_norm": 1}),
    ((7,), "t", (), (4,), {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}),
]:
    *qkv, packed, decay, beta = (
        Fed(real(*shape, *size), axes + "-" * len(size)) for size in ((2, 4), (2, 4), (4, 3), (28,), (4, *more), (4,))
    )
    gates = (decay, beta) if bias else (decay if axes == "bs" else None, None)
    inputs = *((packed, None, None) if more else qkv), offsets if shape == (7,) else None, *gates
    rates = (real(4), real(*bias)) if bias else ()
    case("GatedDeltaNet", *inputs, Fed(real(3, 4, 3, 4), "b---"), *rates, outputs="yy", **attributes)
for packed_type, (elements, size) in {
    0: (1, 4), 1: (1, 2), 30: (1, 2), 6: (32, 22), 8: (32, 34), 13: (256, 176), 14: (256, 210), 20: (32, 18),
    23: (256, 136), 42: (64, 18), 2: (32, 18),
}.items():  # fmt: skip
    table = codes(5, 2 * size) & 0xBB  # so that the scales are finite and small
    case("GatherPacked", table, indices, K=2 * elements, packed_type=packed_type, output_dtype=1)

# Quantised caches, caches of a fixed size, and scores
for bits, kind, shape in ((8, "PER_TENSOR", (1,)), (4, "PER_CHANNEL", (1, 2, 1, 16))):
    steps = None, None, None, *scales(2, *shape) * (16 if bits == 4 else 1)
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "do_rotary": 1}
    grouped(3, 0, [3, 2], *angles, *steps, **options)
    grouped(2, 3, [8 if bits == 8 else 5], *angles, *steps, batch=1, **options, **(sliding if bits == 8 else {}))
    grouped(1, 7, [5, 3], *angles, *steps, **options)
grouped(3, 6, [3, 2], None, None, None, Fed(real(1, 4, 3, 3), "c-st"), outputs="yyyy", softcap=2.0, qk_output=1)
grouped(1, 7, [5, 3], None, None, None, None, real(4), outputs="yyyy", local_window_size=3, qk_output=2)
for more in ({}, {"softcap": 2.0}, {"smooth_softmax": 1}, {"outputs": "yyyy", "qk_output": 2}):  # padding past a window
    grouped(6, 0, [6, 2], local_window_size=3, **more)
held, beams = Fed(int32(2), "-"), Fed(int32([[1, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0]]), "nwp")
for new, sources in ((3, None), (3, beams), (1, beams)):
    inputs = *(tokens(32, new) for _ in "qkv"), real(96), None, None, cache(6), cache(6), held, sources
    case("MultiHeadAttention", *inputs, outputs="yyyy", num_heads=2, unidirectional=1)
crossing = tokens(32, 1), cache(5), cache(5), longer
case("DecoderMaskedMultiHeadAttention", *crossing, *[None] * 6, real(96), outputs="y--y", num_heads=2, output_qk=1)
for sources in ((None, None), (int32(2), beams)):
    inputs = (
        *(tokens(32, 1) for _ in "qkv"),
        mask._replace(axes="bt"),
        Fed(real(1, 2, 1, 3), "---t"),
        cache(6),
        cache(6),
    )
    options = {"num_heads": 2, "past_present_share_buffer": 1, "output_qk": 1, "mask_filter_value": -3.0, "scale": 0.1}
    case("DecoderMaskedMultiHeadAttention", *inputs, held, *sources, real(96), outputs="yyyy", **options)

# General ops
case("CDist", Fed(real(3, 4), "m-"), Fed(real(5, 4), "n-"), metric="euclidean")
case("CDist", Fed(real(3, 4), "m-"), real(5, 4))
case("Inverse", Fed(real(2, 3, 3) + 3 * np.eye(3, dtype="f"), "bnn"))
case("ExpandDims", tokens(4), np.int32(-2))
case("MatMulInteger16", Fed(codes(3, 4, dtype="int16"), "m-"), codes(4, 5, dtype="int16"))
case("UnfoldTensor", image, size=2, dim=-2, step=2)
case("GatherND", tokens(4), Fed(int32([1, -1], [0, 2]), "n-"))
case("GridSample", image, Fed(real(2, 3, 2, 2), "bp--"), mode="bicubic", padding_mode="border", align_corners=1)
case("Trilu", tokens(4), Fed(np.array(-1), ""), upper=0)
case("Pad", tokens(4), np.array([[0, 1, 2, 0, 0, -1]]), np.float32([7]))
case("Range", Fed(int32(2), "-"), Fed(np.array(9, np.int32), ""))
case("Unique", Fed(real(9).round(), "n"), outputs="yyy")
options = {"strides": [2, 3], "dilations": [2, 1], "group": 2, "output_padding": [1, 0]}
case("ConvTransposeWithDynamicPads", image, real(4, 3, 2, 3), Fed(np.array([1, 0, 2, 1]), "-"), real(6), **options)
boxes = Fed(np.float32([[0, 0, 1, 1], [0.9, -0.2, 0.1, 0.7], [0.125, 0.5, 0.625, 1.3]]), "r-"), Fed(int32(1, 0, 1), "r")
case("CropAndResize", image, *boxes, int32(3, 1), mode="nearest")
case("CropAndResize", image, *boxes, Fed(int32(4, 7), "-"), extrapolation_value=9.0)
case("DynamicTimeWarping", Fed(real(1, 7, 4).round(), "-mn"))  # with ties
case("DynamicTimeWarping", Fed(abs(real(5, 8)), "mn"))

# The standard's retired ops
for op_type in ("Affine", "ParametricSoftplus", "ScaledTanh"):
    case(op_type, tokens(4), alpha=1.5, beta=-0.5)
case("Scale", tokens(4), scale=-0.3)
case("ImageScaler", image, scale=0.5, bias=[1.0, -2.0, 0.0, 3.5])
case("Crop", image, border=[2, 1, 0, 0], scale=[3, 2])
case("Crop", image, border=[1, 2, 3, 0])
case("DynamicSlice", image, np.array([1, 0]), np.array([2, -1]))
case("DynamicSlice", image, Fed(int32(1, -3), "-"), Fed(int32(99, -1), "-"), int32(3, 2))
