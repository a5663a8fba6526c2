"""Where onnxruntime differs from the standard: the signatures of its own ops, and the kernels that it lacks.

An op of its domain goes by its full name, "com.microsoft.Gelu", since some share their type with a standard op.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, defs, helper

from pir import dtypes

DOMAIN = "com.microsoft"
MS = DOMAIN + "."
NCHWC = MS + "nchwc."
RMS_NORM = "SimplifiedLayerNormalization"
"""onnxruntime puts this one in the standard's domain."""

# The standard allows these, but onnxruntime has no kernel, or only lately. An export uses them if nothing else fits.
SELDOM_IMPLEMENTED = {
    op_type: frozenset(map(dtypes.as_dtype, names.split()))
    for op_types, names in {
        "Where": "bool int16 uint16 uint32 uint64",
        "Max Min Pad Clip": "int16 uint16",
        "ReduceSum ReduceProd ReduceMean CumSum": "uint32 uint64",
        "ReduceMax ReduceMin": "bool uint32 uint64",
        "ArgMax ArgMin": "int16 uint16 uint32 uint64",
        "TopK": "uint16 uint32 uint64",
        "Conv": "float64",
        "Relu": "int16 int64",
        "Gemm Einsum": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    }.items()
    for op_type in op_types.split()
}


class Signature(NamedTuple):
    formals: str
    """Inputs -> outputs, each `name:type`, of type T by default. After it, ? is optional, * variadic, ! not read."""
    types: Mapping[str, str]
    attributes: Mapping[str, Any] = {}
    """The default of each, or its kind if it has none. A name that ends in ! is read only at its default."""
    required: str = ""


_Kind: Any = defs.OpSchema.AttrType
_INT, _INTS, _FLOAT, _FLOATS, _STRING = _Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING
_REAL, _ANY_REAL, _BYTE = "float float16 bfloat16", "float float16 bfloat16 double", "int8 uint8"
_USUAL_REAL, _CODES = "float float16", "int8 uint8 int16 uint16 int4 uint4"
_NUMBER = "float float16 double int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_ANY, _IEEE, _INDEX = _NUMBER + " bool string complex64 complex128", "float float16 double", "int32 int64"

_POOL = {"auto_pad": "NOTSET", "kernel_shape": _INTS, "pads": _INTS, "strides": _INTS}
_CONV = _POOL | {"dilations": _INTS, "group": 1}
_FUSED_CONV = _CONV | {"activation": _STRING, "activation_params": _FLOATS}
_DILATED_POOL = _POOL | {"dilations": _INTS, "ceil_mode": 0}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_HEADS = {"num_heads": _INT, "unidirectional": 0, "scale": _FLOAT, "mask_filter_value": _FLOAT}
_PLAIN_CACHE = {"do_rotary!": 0, "past_present_share_buffer!": 0}
_GROUP_NORM = {"activation": _INT, "groups": _INT, "channels_last": 1, "epsilon": 1e-5}
_EXPERTS = {
    "k": 1, "normalize_routing_weights": 0, "use_sparse_mixer!": 0, "activation_type": "relu", "activation_alpha": 1.0,
    "activation_beta": 0.0, "swiglu_fusion": 0, "swiglu_limit": _FLOAT, "swiglu_limit_after_activation!": 0,
}  # fmt: skip
_ROTARY = {
    "num_heads": _INT, "rotary_embedding_dim": _INT, "interleaved": _INT, "is_packed_batching!": 0, "scale": _FLOAT,
}  # fmt: skip
_ROTARY_FORMALS = "input position_ids:int64 cos_cache sin_cache -> output"
_SKIP_OUTPUTS = "output mean:float? inv_std_var:float? input_skip_bias_sum?"
_QUANTIZED_UNARY = "X X_scale:float X_zero_point? Y_scale:float Y_zero_point? -> Y"
_QUANTIZED_BINARY = "A A_scale:float A_zero_point? B B_scale:float B_zero_point? C_scale:float C_zero_point? -> C"

_OF_THE_DOMAIN = {
    "Attention": Signature(
        "input weights bias? mask_index:int32? past? attention_bias? past_sequence_length:int32! -> output present?",
        {"T": _REAL},
        _HEADS | _PLAIN_CACHE | {"qkv_hidden_sizes": _INTS, "rotary_embedding_dim": _INT},
        "num_heads",
    ),
    "BiasAdd": Signature("X bias skip -> Y", {"T": _USUAL_REAL}),
    "BiasGelu": Signature("A B -> C", {"T": _ANY_REAL}),
    "BiasSplitGelu": Signature("X bias -> Y", {"T": _USUAL_REAL}),
    "BranchwiseRMSNorm": Signature("X scale:M? -> Y", {"T": _REAL, "M": _REAL}, {"num_branches": 0, "epsilon": 1e-5}),
    "CDist": Signature("A B -> C", {"T": "float double"}, {"metric": "sqeuclidean"}),
    "CausalConvWithState": Signature(
        "input weight bias? past_state? -> output present_state state_update!",
        {"T": _REAL},
        {"activation": "none", "dilation": 1, "channels_last": 0, "ndim!": 1, "state_channels_last!": -1}
        | {f"{name}!": 0 for name in ("state_window", "state_length", "state_update_capacity")}
        | {"input_channel_offset!": 0, "input_channels!": 0},
    ),
    "ConvTransposeWithDynamicPads": Signature(
        "X W Pads:int64? B? -> Y",
        {"T": _IEEE},
        {name: x for name, x in _CONV.items() if name != "pads"} | {"output_padding": _INTS},
    ),
    "CropAndResize": Signature(
        "X rois batch_indices:int32 crop_size:int32 -> Y",
        {"T": _IEEE},
        {"mode": "bilinear", "extrapolation_value": 0.0},
    ),
    "DecoderMaskedMultiHeadAttention": Signature(
        "query key? value? mask_index:int32? attention_bias? past_key? past_value? past_sequence_length:int32? "
        "beam_width:int32? cache_indirection:int32? bias? -> output present_key? present_value? qk:S?",
        {"T": _USUAL_REAL, "S": _USUAL_REAL},
        dict.fromkeys(("num_heads", "past_present_share_buffer", "output_qk"), _INT)
        | dict.fromkeys(("scale", "mask_filter_value"), _FLOAT),
        "num_heads",
    ),
    "DequantizeLinear": Signature(
        "x:Q x_scale x_zero_point:Q? -> y", {"T": _USUAL_REAL, "Q": _CODES + " int32"}, {"axis": _INT}
    ),
    "DynamicQuantizeLSTM": Signature(
        "X W:Q R:Q B? sequence_lens:int32? initial_h? initial_c? P? W_scale W_zero_point:Q R_scale R_zero_point:Q "
        "-> Y? Y_h? Y_c?",
        {"T": "float", "Q": _BYTE},
        {"direction": "forward", "hidden_size": _INT, "input_forget": 0, "clip": _FLOAT}
        | {"activations": _Kind.STRINGS, "activation_alpha": _FLOATS, "activation_beta": _FLOATS},
    ),
    "DynamicQuantizeMatMul": Signature("A B:Q b_scale b_zero_point:Q? bias? -> Y", {"T": "float", "Q": _BYTE}),
    "DynamicTimeWarping": Signature("input -> output:int32", {"T": "float"}),
    "EmbedLayerNormalization": Signature(
        "input_ids:int32 segment_ids:int32? word_embedding position_embedding segment_embedding? gamma beta "
        "mask:int32? position_ids:int32? -> output mask_index:int32? embedding_sum?",
        {"T": _USUAL_REAL},
        {"epsilon": 1e-12, "mask_index_type": _INT},
    ),
    "EngramGate": Signature(
        "key query value key_norm_scale query_norm_scale conv_norm_scale? -> output gated_value_normed?",
        {"T": _REAL},
        {"epsilon": 1e-5},
    ),
    "ExpandDims": Signature("X axis:int32 -> Y", {"T": _ANY}),
    "FastGelu": Signature("X bias? -> Y", {"T": _ANY_REAL}),
    "FusedConv": Signature("X W B? Z? -> Y", {"T": "float float16 double"}, _FUSED_CONV),
    "FusedGemm": Signature(
        "A B C? -> Y",
        {"T": "float float16 double int32 int64 uint32 uint64"},
        _PRODUCT
        | {"beta": 1.0, "activation": _STRING}
        | dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), _FLOAT),
    ),
    "FusedMatMul": Signature("A B -> Y", {"T": _ANY_REAL}, _PRODUCT | {"transBatchA": 0, "transBatchB": 0}),
    "GatedAdd": Signature("X Y gate gate_weight! -> output", {"T": _REAL}),
    "GatedDeltaNet": Signature(
        "query key? value? cu_seqlens:int32? decay:G? beta:G? initial_state:float? a_log:float? dt_bias:float? "
        "capture_count:int32! state_update_active:int32! -> output final_state:float? state_update:float!",
        {"T": _REAL, "G": _REAL},
        {"update_rule": "gated_delta", "gate_activation": "none", "beta_activation": "none", "gate_lower_bound": -5.0}
        | {"qk_l2_norm": 0, "scale": 0.0, "chunk_size": 64, "state_update_capacity!": 0},
    ),
    "GatedRMSNorm": Signature("X scale gate -> Y", {"T": _REAL}, {"activation": "silu", "epsilon": 1e-5}),
    "GatherBlockQuantized": Signature(
        "data:Q indices:I scales zero_points:Q? -> output",
        {
            "T": _REAL,
            "Q": "uint8 int4 uint4 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz float4e2m1",
            "I": "int32 int64",
        },
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "GatherND": Signature("data indices:I -> output", {"T": _ANY, "I": _INDEX}),
    "GatherPacked": Signature(
        "data:uint8 indices:I -> output",
        {"T": _REAL, "I": _INDEX},
        {"K": _INT, "packed_type": _INT, "output_dtype": 16},
        "K packed_type",
    ),
    "Gelu": Signature("X -> Y", {"T": _ANY_REAL}),
    "GridSample": Signature(
        "X Grid -> Y:R", {"T": _ANY, "R": _IEEE}, {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0}
    ),
    "GroupNorm": Signature(
        "X gamma:M beta:M -> Y", {"T": _USUAL_REAL, "M": _USUAL_REAL}, _GROUP_NORM, "activation groups"
    ),
    "GroupQueryAttention": Signature(
        "query key? value? past_key:C? past_value:C? seqlens_k:int32 total_sequence_length:int32 cos_cache? sin_cache? "
        "position_ids:int64? attention_bias? head_sink? k_scale:float? v_scale:float? q_norm_weight? k_norm_weight? "
        "query_seqlens:int32! -> output present_key:C? present_value:C? output_qk?",
        {"T": _REAL, "C": f"{_REAL} {_BYTE} float8e4m3fn"},
        dict.fromkeys(("num_heads", "kv_num_heads", "do_rotary", "rotary_interleaved", "kv_cache_bit_width"), _INT)
        | dict.fromkeys(("scale", "softcap", "q_norm_epsilon", "k_norm_epsilon"), _FLOAT)
        | {"causal": 1, "local_window_size": -1, "smooth_softmax": -1, "qk_norm_epsilon": 1e-6, "qk_output": 0}
        | {"sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"},
        "num_heads kv_num_heads",
    ),
    "HyperConnectionPostMix": Signature(
        "streams block_output post_mix:M stream_mix:M? -> output", {"T": _REAL, "M": _REAL}, {"num_branches": 0}
    ),
    "HyperConnectionPreMix": Signature(
        "streams pre_mix:M -> output", {"T": _REAL, "M": _REAL}, {"num_branches": 0, "reduction_scale": 1.0}
    ),
    "Inverse": Signature("X -> Y", {"T": _IEEE}),
    "LinearAttention": Signature(
        "query key value past_state:S? decay? beta? -> output present_state:S",
        {"T": _REAL, "S": _REAL},
        dict.fromkeys(("q_num_heads", "kv_num_heads"), _INT)
        | {"update_rule": "gated_delta", "scale": 0.0, "chunk_size": 64, "state_window!": 0},
        "q_num_heads kv_num_heads",
    ),
    "LinearAttentionGate": Signature("a dt_bias:float decay_scale:float b? -> decay beta?", {"T": _REAL}),
    "MRotaryEmbedding": Signature(
        _ROTARY_FORMALS, {"T": _REAL}, _ROTARY | {"mrope_section": _INTS, "mrope_layout": _INT}, "mrope_section"
    ),
    "MatMulBnb4": Signature(
        "A B:uint8 absmax -> Y",
        {"T": _REAL},
        dict.fromkeys(("K", "N", "block_size", "quant_type"), _INT) | {"transB!": 1, "training_mode": 0},
        "K N block_size quant_type",
    ),
    "MatMulInteger16": Signature("A:P B:Q -> Y", {"T": "int32 uint32", "P": "int16 uint16", "Q": "int16 uint16"}),
    "MatMulIntegerToFloat": Signature(
        "A:P B:Q a_scale b_scale a_zero_point:P? b_zero_point:Q? bias? -> Y", {"T": _USUAL_REAL, "P": _BYTE, "Q": _BYTE}
    ),
    "MatMulNBits": Signature(
        "A B:uint8 scales zero_points:Z? g_idx:int32? bias? -> Y",
        {"T": _REAL, "Z": _REAL + " uint8"},
        {"K": _INT, "N": _INT, "block_size": _INT, "bits": 4, "accuracy_level": 0, "weight_prepacked!": 0},
        "K N block_size",
    ),
    "MoE": Signature(
        "input router_probs fc1_experts_weights fc1_experts_bias? fc2_experts_weights fc2_experts_bias? "
        "fc3_experts_weights! fc3_experts_bias! -> output",
        {"T": _REAL},
        _EXPERTS,
    ),
    "MoEGroupRouter": Signature(
        "logits expert_bias:float projection_weight? -> router_probs? selection_scores:float? router_weights:float?",
        {"T": _REAL},
        {"top_k": _INT, "n_group": 1, "topk_group": 1, "group_topk": 2, "router_sentinel": -10000.0},
        "top_k",
    ),
    "MultiHeadAttention": Signature(
        "query key? value? bias? key_padding_mask:int32? attention_bias? past_key? past_value? "
        "past_sequence_length:int32? cache_indirection:int32? -> output present_key? present_value? qk:S?",
        {"T": _REAL, "S": _REAL},
        _HEADS,
        "num_heads",
    ),
    "NhwcConv": Signature("X W B? -> Y", {"T": "float float16 double"}, _CONV),
    "NhwcMaxPool": Signature("x -> y", {"T": _BYTE}, _DILATED_POOL, "kernel_shape"),
    "Pad": Signature("data pads:int64 value? -> output", {"T": _IEEE}, {"mode": "constant"}),
    "QAttention": Signature(
        "input:P weight:Q bias input_scale weight_scale mask_index:int32? input_zero_point:P? weight_zero_point:Q? "
        "past? -> output present?",
        {"T": _USUAL_REAL, "P": _BYTE, "Q": _BYTE},
        _HEADS | _PLAIN_CACHE,
        "num_heads",
    ),
    "QEmbedLayerNormalization": Signature(
        "input_ids:int32 segment_ids:int32? word_embedding_quant:Q position_embedding_quant:Q segment_embedding:Q? "
        "gamma_quant:Q beta_quant:Q mask:int32? word_embedding_scale position_embedding_scale segment_embedding_scale? "
        "gamma_scale beta_scale word_embedding_zero_point:Q position_embedding_zero_point:Q "
        "segment_embedding_zero_point:Q? gamma_zero_point:Q beta_zero_point:Q -> layernorm_out mask_index_out:int32",
        {"T": "float", "Q": _BYTE},
        {"epsilon": 1e-12},
    ),
    "QGemm": Signature(
        "A:P a_scale a_zero_point:P B:Q b_scale b_zero_point:Q C:int32? y_scale? y_zero_point:Z? -> Y:R",
        {"T": "float", "P": _BYTE, "Q": _BYTE, "Z": _BYTE, "R": _BYTE + " float"},
        _PRODUCT,
    ),
    "QLinearAdd": Signature(_QUANTIZED_BINARY, {"T": _BYTE}),
    "QLinearAveragePool": Signature(
        "X x_scale:float x_zero_point? y_scale:float y_zero_point? -> Y",
        {"T": _BYTE},
        _POOL | {"ceil_mode": 0, "count_include_pad": 0, "channels_last": 0},
        "kernel_shape",
    ),
    "QLinearConcat": Signature(
        "Y_scale:float Y_zero_point inputs:V* -> Y", {"T": _BYTE, "V": _BYTE + " float"}, {"axis": _INT}, "axis"
    ),
    "QLinearConv": Signature(
        "x:P x_scale:float x_zero_point:P w:Q w_scale:float w_zero_point:Q y_scale:float y_zero_point B:int32? -> y",
        {"T": _BYTE, "P": _BYTE, "Q": _BYTE},
        _CONV | {"channels_last": 0},
    ),
    "QLinearGlobalAveragePool": Signature(
        "X x_scale:float x_zero_point y_scale:float y_zero_point -> Y", {"T": _BYTE}, {"channels_last": 0}
    ),
    "QLinearLeakyRelu": Signature(_QUANTIZED_UNARY, {"T": _BYTE}, {"alpha": 0.01}),
    "QLinearMul": Signature(_QUANTIZED_BINARY, {"T": _BYTE}),
    "QLinearSigmoid": Signature(_QUANTIZED_UNARY, {"T": _BYTE}),
    "QLinearSoftmax": Signature(
        "X X_scale:float x_zero_point? y_scale:float y_zero_point -> Y",
        {"T": _BYTE},
        {"axis": -1, "opset": _INT},
        "opset",
    ),
    "QLinearWhere": Signature(
        "condition:bool X x_scale:float x_zero_point Y y_scale:float y_zero_point z_scale:float z_zero_point -> Z",
        {"T": _BYTE},
    ),
    "QMoE": Signature(
        "input router_probs fc1_experts_weights:Q fc1_scales:S? fc1_experts_bias? fc2_experts_weights:Q fc2_scales:S? "
        "fc2_experts_bias? fc3_experts_weights:Q! fc3_scales:S! fc3_experts_bias! fc1_zero_points:Q? "
        "fc2_zero_points:Q? fc3_zero_points:Q! router_weights! fc1_global_scale:float! fc2_global_scale:float! "
        "fc1_act_scale:float! fc2_act_scale:float! fc1_act_block_scale:S! fc2_act_block_scale:S! -> output",
        {"T": _REAL, "Q": "uint8 float8e4m3fn", "S": _REAL + " float8e8m0 float8e4m3fn"},
        _EXPERTS
        | {"expert_weight_bits": 4, "block_size": _INT, "accuracy_level": 0, "weights_prepacked": -1}
        | {"quant_type!": "int", **{f"fc{layer}_expert_weight_bits": _INT for layer in (1, 2, 3)}},
    ),
    "QuantizeLinear": Signature("x y_scale y_zero_point:Q? -> y:Q", {"T": _USUAL_REAL, "Q": _CODES}, {"axis": _INT}),
    "QuickGelu": Signature("X -> Y", {"T": _ANY_REAL}, {"alpha": 1.702}),
    "Range": Signature("start limit delta? -> Y", {"T": "float double int16 int32 int64"}),
    "RotaryEmbedding": Signature(_ROTARY_FORMALS, {"T": _REAL}, _ROTARY),
    "ScaledSiLU": Signature("X scale:M? -> Y", {"T": _REAL, "M": _REAL}, {"alpha": 1.0}),
    "SkipGroupNorm": Signature(
        "X gamma:M beta:M skip bias? -> Y S?", {"T": _USUAL_REAL, "M": _USUAL_REAL}, _GROUP_NORM, "activation groups"
    ),
    "SkipLayerNormalization": Signature(
        f"input skip gamma beta? bias? -> {_SKIP_OUTPUTS}", {"T": _REAL}, {"epsilon": 1e-12}
    ),
    "SkipSimplifiedLayerNormalization": Signature(
        f"input skip gamma bias? -> {_SKIP_OUTPUTS}", {"T": _REAL}, {"epsilon": 1e-12}
    ),
    "SparseAttention": Signature(
        "query key? value? past_key past_value block_row_indices:int32 block_col_indices:int32 "
        "total_sequence_length:int32 key_total_sequence_lengths:int32 cos_cache? sin_cache? "
        "-> output present_key present_value",
        {"T": _REAL},
        dict.fromkeys(("num_heads", "kv_num_heads", "sparse_block_size", "do_rotary", "rotary_interleaved"), _INT)
        | {"scale": _FLOAT},
        "num_heads kv_num_heads sparse_block_size",
    ),
    "TransposeMatMul": Signature("A B -> Y", {"T": _ANY_REAL}, _PRODUCT),
    "Trilu": Signature("X k:int64? -> Y", {"T": _NUMBER + " bfloat16 bool"}, {"upper": 1}),
    "UnfoldTensor": Signature(
        "input -> output", {"T": _ANY + " bfloat16"}, {"size": _INT, "dim": -1, "step": 1}, "size"
    ),
    "Unique": Signature("x -> y idx:int64 counts:int64", {"T": _ANY}),
    "VarlenCausalConvWithState": Signature(
        "input weight cumulative_sequence_length:int32 bias? initial_state capture_count:int32! kernel_delta! "
        "previous_mask! -> output final_state state_update!",
        {"T": _REAL},
        {"activation": "none", "dilation": 1, "state_update_capacity!": 0, "delta_offset!": 0, "group_size!": 1},
    ),
    "nchwc.AveragePool": Signature("X -> Y", {"T": "float"}, _DILATED_POOL | {"count_include_pad": 0}, "kernel_shape"),
    "nchwc.Conv": Signature("X W B? Sum? -> Y", {"T": "float"}, _FUSED_CONV),
    "nchwc.GlobalAveragePool": Signature("X -> Y", {"T": "float"}),
    "nchwc.GlobalMaxPool": Signature("X -> Y", {"T": "float"}),
    "nchwc.MaxPool": Signature("X -> Y", {"T": "float"}, _DILATED_POOL | {"storage_order": 0}, "kernel_shape"),
    "nchwc.ReorderInput": Signature("X -> Y", {"T": "float"}, {"channels_last": 0}),
    "nchwc.ReorderOutput": Signature("X -> Y", {"T": "float"}, {"channels": 0, "channels_last": 0}),
    "nchwc.Upsample": Signature(
        "X -> Y", {"T": "float"}, {"scales": _INTS, "mode": "nearest", "coordinate_transformation_mode": "asymmetric"}
    ),
}

RETIRED = {
    "Affine": Signature("X -> Y", {"T": _IEEE}, {"alpha": 1.0, "beta": 0.0}),
    "Crop": Signature("input -> output", {"T": _IEEE}, {"border": _INTS, "scale": _INTS}),
    "DynamicSlice": Signature("data starts:I ends:I axes:I? -> output", {"T": _ANY, "I": _INDEX}),
    "ImageScaler": Signature("input -> output", {"T": _IEEE}, {"scale": 1.0, "bias": _FLOATS}),
    "ParametricSoftplus": Signature("X -> Y", {"T": _IEEE}, {"alpha": _FLOAT, "beta": _FLOAT}),
    "Scale": Signature("input -> output", {"T": _IEEE}, {"scale": 1.0}),
    "ScaledTanh": Signature("input -> output", {"T": _IEEE}, {"alpha": _FLOAT, "beta": _FLOAT}),
}
"""The standard's experimental ops, which ONNX no longer defines."""
RETIRED_IN = 10
"""The first opset in which onnxruntime refuses them."""

SIGNATURES = (
    {MS + op_type: signature for op_type, signature in _OF_THE_DOMAIN.items()}
    | RETIRED
    | {
        RMS_NORM: Signature(
            "X scale:V -> Y:V inv_std_var:U?",
            {"T": _ANY_REAL, "V": _ANY_REAL, "U": "float double"},
            {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
        )
    }
)
_BY_SPELLING = {spelling.lower(): name for name in SIGNATURES for spelling in (name, name.removeprefix(MS))}


def onnxruntime_op(word: str) -> str | None:
    """The full name of an op that is given in any letter case, with its domain or without."""
    return _BY_SPELLING.get(word.replace("::", ".").lower())


def domain_and_type(name: str) -> tuple[str, str]:
    domain, _, op_type = name.rpartition(".")
    return (domain, op_type) if name in SIGNATURES else ("", name)


@functools.cache
def definition_of(name: str) -> Any:
    """An op's signature as an `onnx.defs.OpSchema`, which is not registered, since ONNX's registry is shared."""
    signature, schema = SIGNATURES[name], defs.OpSchema
    options: Any = schema.FormalParameterOption

    def formal(text: str) -> Any:
        label, _, kind = text.rstrip("?*!").partition(":")
        option = {"?": options.Optional, "!": options.Optional, "*": options.Variadic}.get(text[-1], options.Single)
        kind = f"tensor({kind})" if kind.islower() else kind or "T"
        return schema.FormalParameter(label, kind, param_option=option, is_homogeneous=text[-1] != "*")

    def attribute(label: str, given: Any) -> Any:
        if isinstance(given, _Kind):
            return schema.Attribute(label, given, required=label in signature.required.split())
        return schema.Attribute(label, helper.make_attribute(label, given))

    inputs, outputs = ([*map(formal, side.split())] for side in signature.formals.split("->"))
    types = [(key, [f"tensor({each})" for each in kinds.split()], "") for key, kinds in signature.types.items()]
    attributes = [attribute(label.rstrip("!"), given) for label, given in signature.attributes.items()]
    domain, op_type = domain_and_type(name)
    return schema(op_type, domain, 1, inputs=inputs, outputs=outputs, type_constraints=types, attributes=attributes)


def unread_part(name: str, node: NodeProto) -> str:
    """What a node has that pirkit does not know the meaning of, if anything. Releases add to these ops, unversioned."""
    signature = SIGNATURES[name]
    sides = zip(("input", "output"), (node.input, node.output), signature.formals.split("->"), strict=True)
    for side, given, listed in sides:
        formals = listed.split()
        for position in (position for position, each in enumerate(given) if each):
            if position >= len(formals) and not formals[-1].endswith("*"):
                return f"{side} {position}"
            if position < len(formals) and formals[position].endswith("!"):
                return f"the {side} {formals[position].rstrip('!').partition(':')[0]}"
    for each in node.attribute:
        if each.name not in signature.attributes and not str(each.name).startswith("__"):
            value = each.s.decode(errors="replace") if each.type == AttributeProto.STRING else each.i
            if each.ref_attr_name or signature.attributes.get(f"{each.name}!") != value:
                return f"the attribute {each.name!r}"
    return ""
