import pirkit as pk
from prim_rules import convolution as rules
from tests.rules.layer_references import F, channels_last, in_torch, like, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


@in_torch
def causal_conv1d(x, weight, bias, state, dilation):
    history = torch.cat([state, x], 2)
    return F.conv1d(history, weight, bias, dilation=dilation, groups=len(weight)), history[..., x.shape[2] :]


@in_torch
def unevenly_padded_conv2d(x, weight, **_):
    return F.conv2d(F.pad(x, (2, 3, 0, 1)), weight)


@in_torch
def same_conv1d(x, weight, **_):
    total = weight.shape[2] - 2 + x.shape[2] % 2
    return F.conv1d(F.pad(x, (total // 2, total - total // 2)), weight, stride=2)


@in_torch
def same_conv2d_transpose(x, weight, **_):
    top, left = ((size - 1) // 2 for size in weight.shape[2:])
    return F.conv_transpose2d(x, weight)[..., top : top + x.shape[2], left : left + x.shape[3]]


@in_torch
def sized_conv1d_transpose(x, weight, stride, output_size):
    return F.conv_transpose1d(x, weight, None, stride, 0, 1)[..., :output_size]


line, image, volume = normal(2, 4, 8), normal(2, 4, 7, 8), normal(1, 2, 5, 6, 7)
steps = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}

SAMPLES = [
    Case(pk.conv1d, line, normal(5, 4, 3), normal(5), padding=1, reference=like("conv1d", padding=1)),
    Case(pk.conv1d, line, normal(5, 4, 3), stride=2, padding="SAME", reference=same_conv1d),
    Case(pk.conv2d, image, normal(6, 2, 3, 3), normal(6), **steps, reference=like("conv2d", **steps)),
    Case(pk.conv2d, image, normal(3, 4, 3, 1), padding=[0, 1, 2, 3], reference=unevenly_padded_conv2d),
    Case(
        pk.conv2d, image, normal(3, 4, 3, 1), padding=[[0, 0], [0, 0], [0, 1], [2, 3]], reference=unevenly_padded_conv2d
    ),
    Case(
        pk.conv2d, normal(2, 5, 6, 4), normal(7, 4, 3, 3), data_format="NHWC", reference=channels_last(like("conv2d"))
    ),
    Case(pk.conv2d, normal(0, 4, 5, 5, dtype="float16"), normal(2, 4, 3, 3, dtype="float16"), reference=like("conv2d")),
    Case(pk.conv3d, volume, normal(4, 2, 3, 1, 3), stride=2, reference=like("conv3d", stride=2)),
    Case(pk.conv1d_transpose, line, normal(4, 5, 3), normal(5), 2, 1, 1, reference=like("conv_transpose1d", 2, 1, 1)),
    Case(
        pk.conv1d_transpose,
        line,
        normal(4, 5, 3),
        stride=2,
        output_size=18,
        reference=sized_conv1d_transpose,
    ),
    Case(
        pk.conv2d_transpose, image, normal(4, 5, 3, 3), normal(10), **steps, reference=like("conv_transpose2d", **steps)
    ),
    Case(pk.conv2d_transpose, image, normal(4, 1, 3, 3), padding="SAME", reference=same_conv2d_transpose),
    Case(
        pk.conv3d_transpose,
        normal(1, 2, 3, 4, 3),
        normal(2, 1, 2, 1, 2),
        stride=3,
        reference=like("conv_transpose3d", stride=3),
    ),
    Case(rules.causal_conv1d, line, normal(4, 1, 3), normal(4), normal(2, 4, 6), 3, reference=causal_conv1d),
    Case(pk.unfold, image, [3, 2], [2, 1], [1, 0], [1, 2], reference=like("unfold", (3, 2), (1, 2), (1, 0), (2, 1))),
    Case(
        pk.fold,
        normal(2, 12, 15),
        [6, 7],
        [3, 2],
        [2, 1],
        [1, 0],
        [1, 2],
        reference=like("fold", (6, 7), (3, 2), (1, 2), (1, 0), (2, 1)),
    ),
]
