"""The models that faults are planted in, each with inputs that owe nothing to the check's own."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from pirkit.check.onnx_file import OnnxFile
from tests import pretrained

HEADER = '<ir_version: 9, opset_import: ["": 20]>'

CNN = """cnn (float[batch, 3, height, width] image) => (float[batch, 10] classes, float[batch, ?, 6] detections) {
    centred = Sub(image, mean)
    padded = Pad<mode = "reflect">(centred, pads)
    stem = Conv<strides = [2, 2]>(padded, stem_w, stem_b)
    normed = BatchNormalization<epsilon = 1e-3>(stem, bn_scale, bn_bias, bn_mean, bn_var)
    clipped = Clip(normed, zero, six)
    depthwise = Conv<group = 8, pads = [2, 2, 2, 2], dilations = [2, 2]>(clipped, depth_w)
    swished = HardSwish(depthwise)
    pooled = GlobalAveragePool(swished)
    squeezed = Conv(pooled, squeeze_w)
    gate = HardSigmoid<alpha = 0.2, beta = 0.5>(squeezed)
    gated = Mul(swished, gate)
    skipped = Add(gated, clipped)
    small = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 0>(skipped)
    deep = Conv<pads = [1, 1, 1, 1]>(small, deep_w, deep_b)
    leaky = LeakyRelu<alpha = 0.1>(deep)
    instance = InstanceNormalization<epsilon = 1e-5>(leaky, bn_scale, bn_bias)
    smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 0>(instance)
    large = Resize<mode = "linear", coordinate_transformation_mode = "half_pixel">(smooth, "", scales)
    cropped = Slice(large, i1, end, i2)
    trimmed = Slice(cropped, i0, last, i3)
    soft = Softplus(trimmed)
    bent = Tanh(soft)
    mish = Mul(trimmed, bent)
    head = Conv(mish, head_w)
    flat = Reshape(head, anchors)
    rows = Transpose<perm = [0, 2, 1]>(flat)
    corners = Slice(rows, i0, i4, i2)
    logits = Slice(rows, i4, end, i2)
    boxes = Mul(corners, side)
    scores = Sigmoid(logits)
    detections = Concat<axis = 2>(boxes, scores)
    averages = ReduceMean<keepdims = 0>(leaky, space)
    peaks = ReduceMax<keepdims = 0>(smooth, space)
    features = Concat<axis = 1>(averages, peaks)
    rectified = Relu(features)
    dense = Gemm<transB = 1, alpha = 1.0, beta = 1.0>(rectified, dense_w, dense_b)
    classes = Softmax<axis = 1>(dense)
}"""

DECODER = """decoder (int64[batch, length] ids, float[batch, 2, past, 8] past_keys,
    float[batch, 2, past, 8] past_values, bool use_cache)
    => (float[batch, length, 200] logits, float[batch, 2, ?, 8] keys, float[batch, 2, ?, 8] values) {
    old_keys, old_values = If(use_cache) <
        then_branch = cached () => (float[batch, 2, ?, 8] k1, float[batch, 2, ?, 8] v1) {
            k1 = Slice(past_keys, window, end, i2)
            v1 = Slice(past_values, window, end, i2)
        },
        else_branch = fresh () => (float[batch, 2, ?, 8] k0, float[batch, 2, ?, 8] v0) {
            k0 = Slice(past_keys, i0, i0, i2)
            v0 = Slice(past_values, i0, i0, i2)
        }>
    old_shape = Shape(old_keys)
    start = Gather(old_shape, n2)
    ids_shape = Shape(ids)
    count = Gather(ids_shape, n1)
    total = Add(start, count)
    positions = Range(start, total, n1)
    places = Range(n0, total, n1)
    tokens = Gather(embedding, ids)
    learnt = Gather(position_table, positions)
    x = Add(tokens, learnt)
    squares = Pow(x, two)
    power = ReduceMean(squares, last)
    guarded = Add(power, epsilon)
    root = Sqrt(guarded)
    unit = Div(x, root)
    h = Mul(unit, gain)
    qkv = MatMul(h, qkv_w)
    by_head = Reshape(qkv, heads)
    across = Transpose<perm = [0, 2, 1, 3]>(by_head)
    q, k, v = Split<axis = 1, num_outputs = 3>(across)
    cos = Gather(cos_table, positions)
    sin = Gather(sin_table, positions)
    ROTATE(q) ROTATE(k)
    keys = Concat<axis = 2>(old_keys, k_rotated)
    values = Concat<axis = 2>(old_values, v)
    keys_t = Transpose<perm = [0, 1, 3, 2]>(keys)
    products = MatMul(q_rotated, keys_t)
    scaled = Mul(products, scale)
    capped = Tanh(scaled)
    scores = Mul(capped, cap)
    column = Unsqueeze(positions, i1)
    causal = LessOrEqual(places, column)
    oldest = Sub(column, reach)
    recent = Greater(places, oldest)
    seen = And(causal, recent)
    masked = Where(seen, scores, lowest)
    weights = Softmax<axis = -1>(masked)
    mixed = MatMul(weights, values)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    merged = Reshape(back, width)
    attended = MatMul(merged, out_w)
    residual = Add(x, attended)
    normed = LayerNormalization<epsilon = 1e-5, axis = -1>(residual, gain, shift)
    up = MatMul(normed, up_w)
    gate = MatMul(normed, gate_w)
    opening = Sigmoid(gate)
    silu = Mul(gate, opening)
    active = Gelu<approximate = "tanh">(up)
    hidden = Mul(active, silu)
    down = MatMul(hidden, down_w)
    last_state = Add(residual, down)
    logits = MatMul(last_state, vocabulary)
}"""

ROTATE = """X_low = Slice(X, i0, i4, last) X_high = Slice(X, i4, end, last) X_minus = Neg(X_high)
    X_turned = Concat<axis = -1>(X_minus, X_low) X_cos = Mul(X, cos) X_sin = Mul(X_turned, sin)
    X_rotated = Add(X_cos, X_sin)"""

INDICES = {"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i4": [4], "end": [2**31], "last": [-1]}
INDICES |= {"n0": 0, "n1": 1, "n2": 2}


def _file(text, shapes, **constants):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(HEADER + text)
    weights = {name: rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    for name, data in (weights | INDICES | constants).items():
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return OnnxFile(model)


def cnn():
    shapes = {"stem_w": (8, 3, 3, 3), "depth_w": (8, 1, 3, 3), "squeeze_w": (8, 8, 1, 1), "deep_w": (8, 8, 3, 3)}
    shapes |= {"head_w": (6, 8, 1, 1), "dense_w": (10, 16), "dense_b": (10,), "mean": (3, 1, 1)}
    shapes |= dict.fromkeys(("stem_b", "deep_b", "bn_scale", "bn_bias", "bn_mean"), (8,))
    numbers = {"zero": 0.0, "six": 6.0, "side": 640.0, "scales": [1.0, 1, 2, 2], "bn_var": np.linspace(0.5, 2, 8)}
    file = _file(CNN, shapes, pads=[0, 0, 1, 1, 0, 0, 1, 1], anchors=[0, 6, -1], space=[2, 3], **numbers)
    rng = np.random.default_rng(1)
    cases = [((1, 3, 32, 32), 1), ((3, 3, 21, 46), 1), ((2, 3, 64, 9), 60), ((5, 3, 16, 16), 0.01), ((1, 3, 9, 9), 900)]
    return file, [{"image": rng.standard_normal(shape, np.float32) * scale} for shape, scale in cases]


def decoder():
    shapes = {"embedding": (200, 16), "position_table": (128, 16), "qkv_w": (16, 48), "out_w": (16, 16), "gain": (16,)}
    shapes |= {"up_w": (16, 32), "gate_w": (16, 32), "down_w": (32, 16), "vocabulary": (16, 200), "shift": (16,)}
    angles = np.tile(np.arange(128)[:, None] / 100 ** (np.arange(4) / 4), 2)
    numbers = {"two": 2.0, "epsilon": 1e-6, "scale": 0.003, "cap": 120.0, "lowest": -1e9, "reach": 48, "window": [-64]}
    numbers |= {"cos_table": np.cos(angles), "sin_table": np.sin(angles), "heads": [0, 0, 6, 8], "width": [0, 0, 16]}
    text = DECODER.replace("ROTATE(q)", ROTATE.replace("X", "q")).replace("ROTATE(k)", ROTATE.replace("X", "k"))
    rng = np.random.default_rng(1)

    def feed(batch, length, past, scale=1):
        keys, values = rng.standard_normal((2, batch, 2, past, 8), np.float32) * scale
        ids = rng.integers(0, 200, (batch, length))
        return {"ids": ids, "past_keys": keys, "past_values": values, "use_cache": np.array(past > 1)}

    cases = [(1, 7, 1), (2, 1, 9), (3, 5, 40), (8, 128, 0), (1, 1, 100), (2, 3, 6, 50), (2, 3, 6, 20000)]
    return _file(text, shapes, **numbers), [feed(*case) for case in cases]


def minilm():
    feeds = [pretrained.token_feed(*shape) for shape in [(2, 9), (1, 1), (3, 24), (1, 512)]]
    feeds[2]["token_type_ids"][:, 12:] = 1
    feeds[3]["attention_mask"][:] = 1
    return OnnxFile(pretrained.minilm()), feeds
