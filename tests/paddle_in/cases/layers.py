"""Layers, and their functional forms."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.paddle_in.cases.registry import (
    ANY_IMAGE,
    IMAGE,
    LINE,
    MATRIX,
    SEQUENCE,
    VOLUME,
    Input,
    case,
    ids,
    real,
    unit,
)


@case(
    ANY_IMAGE,
    plain=lambda: nn.Conv2D(4, 2, 3, 2, 1),
    same=lambda: nn.Conv2D(4, 2, [2, 3], 2, "SAME", bias_attr=False),
    spread=lambda: nn.Conv2D(4, 2, 3, 1, "SAME", 2),
    uneven=lambda: nn.Conv2D(4, 2, 2, 1, [1, 0, 2, 1], 2, 2),
    depthwise=lambda: nn.Conv2D(4, 8, 3, padding="VALID", groups=4),
    last=lambda: nn.Conv2D(4, 2, 3, padding=1, data_format="NHWC"),
    mirrored=lambda: nn.Conv2D(4, 2, 3, padding=1, padding_mode="reflect"),
)
def convolutions(x, plain, same, spread, uneven, depthwise, last, mirrored):
    return [plain(x), same(x), spread(x), uneven(x), depthwise(x), last(x.transpose([0, 2, 3, 1])), mirrored(x)]


@case(
    IMAGE,
    VOLUME,
    up=lambda: nn.Conv2DTranspose(4, 2, 3, 2, 1, 1),
    same=lambda: nn.Conv2DTranspose(4, 2, 3, 2, "SAME"),
    depthwise=lambda: nn.Conv2DTranspose(4, 4, 2, 2, groups=4),
    line=lambda: nn.Conv1D(4, 2, 3, 2, 1),
    line_up=lambda: nn.Conv1DTranspose(4, 2, 3, 2),
    solid=lambda: nn.Conv3D(2, 2, 2, padding=1),
    solid_up=lambda: nn.Conv3DTranspose(2, 1, 2, 2),
)
def other_convolutions(x, v, up, same, depthwise, line, line_up, solid, solid_up):
    columns = F.unfold(x, [2, 3], [1, 2], [1, 0, 0, 2])
    return [
        *(up(x), same(x), depthwise(x), depthwise(x, output_size=[15, 12]), line(x[:, :, 0]), line_up(x[:, :, 0])),
        *(solid(v), solid_up(v), columns, F.fold(F.unfold(x[0][None], 2), [7, 6], 2)),
    ]


@case(ANY_IMAGE)
def pooling(x):
    last = x.transpose([0, 2, 3, 1])
    return [
        *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME")),
        *(F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, exclusive=False), F.avg_pool2d(x, 3, 2, 1, True)),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, 2, 0, True, False), F.lp_pool2d(x, 2, 2)),
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, [3, 2]), F.avg_pool2d(last, 2, data_format="NHWC")),
        *(*F.max_pool2d(x, 2, return_mask=True), F.adaptive_max_pool2d(x, 2), F.avg_pool2d(x, 2, 1, [0, 1, 1, 0])),
    ]


@case(LINE, VOLUME, IMAGE)
def other_pooling(x, v, image):
    pooled, where = F.max_pool2d(image, 2, return_mask=True)
    return [
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1), F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 2)),
        *(F.max_pool3d(v, 2), F.avg_pool3d(v, 2, 1, 1), F.adaptive_avg_pool3d(v, 2), F.adaptive_max_pool3d(v, 2)),
        *(F.max_unpool2d(pooled, where, 2), F.max_pool2d(image, 3, 2, 1, ceil_mode=True)),
    ]


@case(real("n", 4, "h", "w"))
def resizing(x):
    h, w = x.shape[2:]
    return [
        *(
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, [5, 9]),
            F.interpolate(x, [h + 1, w * 2], mode="bilinear"),
        ),
        *(F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, [4, 9], None, "bilinear", True)),
        *(F.interpolate(x, [4, 9], None, "bilinear", False, 1), F.interpolate(x, [9, 4], mode="bicubic")),
        *(F.interpolate(x, paddle.shape(x)[2:] + 2), F.interpolate(x, scale_factor=[0.5, 1.5])),
        F.interpolate(x.transpose([0, 2, 3, 1]), [3, 3], mode="bilinear", data_format="NHWC"),
    ]


@case(real("n", 1, 14, 90), real("n", 1, "h", "w"))
def resizing_that_rounds(fixed, x):
    """In float32, output 23 of 46 reads pixel 6 of 14, not 7. In float64, 0.7 of 90 is less than 63."""
    x = x.repeat_interleave(2, 2).tile([1, 1, 1, 10])  # 14 by 60, then 12 by 90
    return [
        y[:, :, ::rows, ::columns]
        for image in (fixed, x)
        for y, rows, columns in (
            (F.interpolate(image, [46, 2]), 1, 1),
            (F.interpolate(image, scale_factor=0.7), 4, 1),
            (F.interpolate(image, scale_factor=[0.25, 1.7]), 2, 1),
            (F.interpolate(image, scale_factor=0.7, mode="bilinear"), 4, 1),
            (F.interpolate(image.transpose([0, 2, 3, 1]), [46, 2], data_format="NHWC"), 1, 1),
        )
    ]


@case(real("n", 2, "h", "w"), real("n", 1, 4, 5, 6))
def averages_with_uneven_padding(x, v):
    return [
        *(F.avg_pool2d(x, 3, 2, padding, exclusive=False) for padding in ("SAME", [0, 1, 2, 1], [1, 2, 1, 0])),
        F.avg_pool2d(x, 4, 2, [2, 0, 0, 1], ceil_mode=True, exclusive=False),
        F.avg_pool2d(x.transpose([0, 2, 3, 1]), 2, 1, "SAME", exclusive=False, data_format="NHWC"),
        F.avg_pool3d(v, 3, 2, "SAME", exclusive=False),
    ]


@case(real("n"))
def ranges_that_round(x):
    bounds = [(1, 1.3, 0.1), (0, 2.1, 0.3), (0, 2.1, 0.7), (0.1, 2.2, 0.3), (0, 1.2, 0.2)]
    return [
        *(paddle.arange(*each, dtype=dtype) for each in bounds for dtype in ("float32", "float64")),
        *(paddle.arange(0, 4.5, 1.5, "int64"), x + paddle.arange(x.shape[0], dtype="float32")),
    ]


@case(real("n", 3), unit("n", 3), unit(3))
def weighted_logit_loss(x, label, weight):
    return [
        F.binary_cross_entropy_with_logits(x, label, reduction="none", pos_weight=4 * weight),
        F.binary_cross_entropy_with_logits(x, label, weight, pos_weight=weight),
    ]


@case(LINE, VOLUME, real("n", 4, 4, 6), real("n", 2, 3))
def rearranging(x, v, image, theta):
    grid = F.affine_grid(theta, [image.shape[0], 4, 3, 3], False)
    return [
        *(F.interpolate(image, scale_factor=1.1, mode="bilinear"), F.interpolate(image, scale_factor=[1.1, 2.0])),
        F.interpolate(image, scale_factor=[1.1, 2.0], mode="bilinear"),
        *(F.interpolate(x, [9], mode="linear"), F.interpolate(v, [3, 6, 5], mode="trilinear")),
        *(F.pixel_shuffle(image, 2), F.pixel_unshuffle(image, 2), F.channel_shuffle(image, 2)),
        *(F.grid_sample(image, grid), F.grid_sample(image, grid, "bilinear", "border", False)),
        *(F.pad(image, [1, 2, 0, 1], value=3.0), F.pad(image, [1, 2, 2, 1], "reflect"), F.pad(x, [2, 1], "replicate")),
        *(F.pad(v, [1, 0, 0, 1, 2, 1], "circular"), F.pad(x, [0, 0, 1, 0, 2, 1]), F.zeropad2d(image, [1, 0, 0, 2])),
        F.pad(image, [1, 2, 0, 1], "replicate", data_format="NHWC"),
    ]


@case(
    IMAGE,
    batch=lambda: nn.BatchNorm2D(4),
    last=lambda: nn.BatchNorm2D(6, data_format="NHWC"),
    flat=lambda: nn.BatchNorm1D(4),
    bare=lambda: nn.BatchNorm2D(4, weight_attr=False, bias_attr=False),
    old=lambda: nn.BatchNorm(4, act="relu"),
    solid=lambda: nn.BatchNorm3D(4),
)
def batch_norms(x, batch, last, flat, bare, old, solid):
    return [batch(x), last(x), flat(x[:, :, 0, 0]), flat(x[:, :, 0]), bare(x), old(x), solid(x[:, :, None])]


@case(
    IMAGE,
    layer=lambda: nn.LayerNorm([7, 6]),
    bare=lambda: nn.LayerNorm(6, 1e-3, weight_attr=False, bias_attr=False),
    group=lambda: nn.GroupNorm(2, 4),
    last=lambda: nn.GroupNorm(3, 6, data_format="NHWC"),
    instance=lambda: nn.InstanceNorm2D(4),
    line=lambda: nn.InstanceNorm1D(4, weight_attr=False, bias_attr=False),
    weighted=lambda: nn.utils.weight_norm(nn.Linear(6, 2)),
    spectral=lambda: nn.utils.spectral_norm(nn.Linear(6, 2)),
    spectral_layer=lambda: nn.SpectralNorm([4, 7, 6], 1, 2),
)
def norms(x, layer, bare, group, last, instance, line, weighted, spectral, spectral_layer):
    return [
        *(layer(x), bare(x), group(x), last(x), instance(x), line(x[:, :, 0]), F.local_response_norm(x, 3, 0.1)),
        *(weighted(x), spectral(x), spectral_layer(x[0])),
    ]


@case(MATRIX)
def dropouts(x):
    return [F.dropout(x, 0.3, training=False), F.dropout(x, 0.3, training=False, mode="downscale_in_infer")]


@case(real("n", 4), unit("n", 4), ids(4, "n"))
def losses(x, p, label):
    return [
        *(F.cross_entropy(x, label), F.cross_entropy(x, F.softmax(p), soft_label=True), F.mse_loss(x, p)),
        *(F.cross_entropy(x, label, ignore_index=1, reduction="none"), F.nll_loss(x, label), F.l1_loss(x, p)),
        *(F.binary_cross_entropy(p, p * p), F.binary_cross_entropy_with_logits(x, p), F.kl_div(x, p)),
        *(F.smooth_l1_loss(x, p), F.label_smooth(p), F.log_loss(p[:, :1], p[:, 1:2])),
    ]


@case(SEQUENCE, real("n", "s", 4), model=lambda: nn.Transformer(4, 2, 1, 1, 8, activation="gelu"))
def encoder_and_decoder(source, target, model):
    return [model(source, target, tgt_mask=model.generate_square_subsequent_mask(target.shape[1]))]


@case(SEQUENCE, real("n", 1, 1, "t"), attention=lambda: nn.MultiHeadAttention(4, 2, need_weights=True))
def attention_layers(x, mask, attention):
    heads = x.reshape([0, 0, 2, 2])
    y, weights, cache = attention(x, cache=attention.gen_cache(x))
    fused = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, training=False)
    return [*attention(x, attn_mask=mask > 0), y, weights, cache.k, fused]


@case(
    SEQUENCE,
    lstm=lambda: nn.LSTM(4, 3, 2, "bidirect", dropout=0.5),
    gru=lambda: nn.GRU(4, 3, 2, time_major=True),
    plain=lambda: nn.SimpleRNN(4, 3),
    relu=lambda: nn.SimpleRNN(4, 3, direction="bidirect", activation="relu"),
)
def recurrent_stacks(x, lstm, gru, plain, relu):
    y, (h, c) = lstm(x)
    return [y, h, c, *gru(x), *plain(x), *relu(x)]


@case(real("n", 5, 4), Input(("n",), "int64", 1, 6), real(2, "n", 3), gru=lambda: nn.GRU(4, 3, direction="bidirect"))
def recurrent_lengths(x, lengths, state, gru):
    return [*gru(x, state, lengths)]


@case(real("n", 4), lstm=lambda: nn.LSTMCell(4, 3), gru=lambda: nn.GRUCell(4, 3), plain=lambda: nn.SimpleRNNCell(4, 3))
def recurrent_cells(x, lstm, gru, plain):
    return [*lstm(x)[1], gru(x)[0], plain(x)[0]]


@case(SEQUENCE, layer=lambda: nn.RNN(nn.LSTMCell(4, 3)))
def cell_in_a_loop(x, layer):
    y, (h, c) = layer(x)
    return [y, h, c]


@case(real("n", 5, 4), Input(("n",), "int64", 1, 6), layer=lambda: nn.BiRNN(nn.GRUCell(4, 3), nn.GRUCell(4, 3)))
def cells_in_two_loops(x, lengths, layer):
    y, (forward, backward) = layer(x, sequence_length=lengths)
    return [y, forward, backward]


@case(SEQUENCE, layer=lambda: nn.LSTM(4, 3, proj_size=2))
def projected_lstm(x, layer):
    return [layer(x)[0]]
