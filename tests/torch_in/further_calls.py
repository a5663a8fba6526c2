"""Calls of the ops that no OpInfo sample leads to, most of them forms that only tracing produces."""

import torch

from pirkit.formats.torch_import.table import aten_op
from tests.torch_in.recorded_calls import Recorded, calls_of

aten = torch.ops.aten


def further_calls():
    torch.manual_seed(0)
    x, whole, image = torch.randn(3, 4), torch.randint(-9, 9, (3, 4)), torch.randn(2, 3, 5, 6)
    ids, statistics = torch.tensor([2, 0, 2, 1]), [torch.rand(3) + 0.5 for _ in range(4)]
    on_pixels = torch.stack([torch.linspace(-3, 3, 25), torch.linspace(3, -3, 25)], 1)[None, :, None]
    with_nan = torch.tensor([-1, 0, 2, torch.nan])
    table = {
        "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": [(whole, 6), (whole > 0, True)],
        "fmod.Scalar floor_divide.Scalar remainder.Scalar div.Scalar mul.Scalar": [(whole, -4), (x, 0.3)],
        "add.Scalar sub.Scalar clamp_max.default clamp_min.default": [(whole, -4), (x, 0.3), (whole, 0.5)],
        "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar": [(whole, 2), (whole, 1.5), (x.round(), 0)],
        "remainder.Scalar_Tensor xlogy.Scalar_Self pow.Scalar": [(3, x), (0, x)],
        "xlogy.Scalar_Other fill.Scalar": [(x, 2.5)],
        "__lshift__.Scalar __rshift__.Scalar bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar": [
            (whole, 2)
        ],
        "__lshift__.Tensor __rshift__.Tensor": [(whole, ids)],
        "zero.default lift_fresh_copy.default rand_like.default uniform.default exponential.default": [(x,)],
        "normal_functional.default sym_numel.default sym_storage_offset.default sym_is_contiguous.default": [(x,)],
        "sym_size.int sym_stride.int": [(x, 1), (x.t(), 1), (image, -3)],
        "fill.Tensor bernoulli.Tensor": [(x, torch.tensor(0.5))],
        "heaviside.default": [(with_nan, x[0]), (whole > 0, whole < 0)],
        "searchsorted.Tensor": [(with_nan, torch.tensor([-2, 0, 1, torch.nan]))],
        "prod.default": [(x,), (whole,)],
        "reflection_pad1d.default replication_pad1d.default": [(x, [2, -1])],
        "reflection_pad2d.default replication_pad2d.default": [(image, [2, 1, -1, 3])],
        "reflection_pad3d.default replication_pad3d.default": [(image, [2, 1, 0, 3, 1, 2])],
        "grid_sampler_2d_backward.default": [
            (torch.randn(1, 2, 25, 1), torch.randn(1, 2, side, side), on_pixels, 0, padding, corners, [True, True])
            for side, corners in ((5, True), (4, False))
            for padding in range(3)
        ],
        "bernoulli.p": [(x, 0.3)],
        "normal.float_Tensor": [(1.0, x.abs())],
        "randperm.default": [(5,), (0,)],
        "native_dropout.default": [(x, 0.3, True), (x, 1.0, True), (x, 0.3, False)],
        "copy.default": [(x, whole[0]), (whole, x * 5), (x > 0, whole)],
        "view.dtype": [(x, torch.int32)],
        "_reshape_alias.default": [(x, [2, 6], [6, 1])],
        "resize.default": [(x, [5, 2])],
        "unsafe_split_with_sizes.default": [(x, [1, 3], 1)],
        "_unsafe_index.Tensor": [(x, [None, ids])],
        "_unsafe_index_put.default": [(x, [ids], torch.randn(4, 4), True)],
        "_embedding_bag_forward_only.default": [(x, ids, torch.tensor([0, 1, 1]), False, mode) for mode in range(3)],
        "_native_batch_norm_legit_no_training.default": [(image, *statistics, 0.1, 1e-3)],
        "_native_batch_norm_legit_functional.default": [(image, *statistics, True, 0.2, 1e-3)],
        "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec": [
            (image, sizes, corners, scales)
            for sizes, scales in (([3, 9], None), ([1, 6], None), (None, [1.1, 0.7]))
            for corners in (False, True)
        ],
    }
    for names, samples in table.items():
        for name in names.split():
            op = aten_op(name)
            yield from (Recorded(op, arguments, {}, op(*arguments)) for arguments in samples)
    for arguments in ((whole, -4), (x, 0.3)):
        for mode in (None, "floor", "trunc"):
            yield from calls_of(aten.div.Scalar_mode, *arguments, rounding_mode=mode)
    for rule, operands in (
        (torch.addmm, (whole, whole[:, :3], whole)),
        (torch.baddbmm, (whole, whole[None, :, :3], whole[None])),
    ):
        yield from calls_of(rule, *operands, beta=2.5, alpha=1.5)
    hidden, causal = torch.tensor([[0, 0, 1], [0, 1, 0]]).bool(), torch.ones(3, 3).triu(1).bool()
    for first, activation, masks in (
        (False, "relu", ()),
        (True, "gelu", (None, hidden)),
        (True, "relu", (causal, hidden)),
    ):
        layer = torch.nn.TransformerEncoderLayer(4, 2, 6, 0, activation, batch_first=True, norm_first=first).eval()
        for weight in layer.parameters():
            torch.nn.init.normal_(weight)
        rows = torch.randn(2, 3, 4)
        yield from calls_of(layer, rows, *masks)
        yield from calls_of(
            layer.self_attn, rows, rows, rows, hidden, bool(masks), average_attn_weights=activation == "gelu"
        )
    for layers in (
        torch.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        torch.nn.LSTM(4, 3, 2, bias=False, proj_size=2, bidirectional=True),
        torch.nn.GRU(4, 3, 2),
        torch.nn.RNN(4, 3),
        torch.nn.RNN(4, 3, nonlinearity="relu"),
    ):
        yield from calls_of(layers.eval(), torch.randn(2, 3, 4))
