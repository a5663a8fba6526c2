import numpy as np

import pirkit as pk
from pir import trees
from prim_rules.recurrent import quantizing_lstm
from tests.rules.layer_references import in_torch, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case
from tests.rules.samples.quantization import dynamic_quantize_linear


def weights(gates, inputs=4, seed=0):
    shapes = (gates * 5, inputs), (gates * 5, 5), (gates * 5,), (gates * 5,)
    return [normal(*shape, seed=4 * seed + place) / 2 for place, shape in enumerate(shapes)]


def cell(name):
    return in_torch(lambda x, states, *tensors: getattr(torch, name)(x, states, *tensors))


def stacked(x, states, layers, mode="LSTM", bidirectional=False, sequence_length=None):
    module = {"LSTM": torch.nn.LSTM, "GRU": torch.nn.GRU, "RNN_TANH": torch.nn.RNN}[mode]
    depth, hidden = len(layers) // (1 + bidirectional), layers[0][1].shape[1]
    options = {"batch_first": True, "bidirectional": bidirectional, "dtype": x.dtype}
    if len(layers[0]) == 5:
        options["proj_size"], hidden = hidden, len(layers[0][4])
        layers = [[*each[:4], each[4].T] for each in layers]
    net = module(x.shape[2], hidden, depth, **options)
    for parameter, tensor in zip(net.parameters(), trees.leaves(layers), strict=True):
        parameter.data.copy_(tensor)
    if sequence_length is None:
        return net(x, states)
    y, last = net(torch.nn.utils.rnn.pack_padded_sequence(x, sequence_length, True, False), states)
    return torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0], last


def layer(mode):
    def reference(x, states, *tensors, sequence_length=None):
        y, last = stacked(x, trees.map_leaves(lambda s: s[None], states), [tensors], mode, False, sequence_length)
        return y, trees.map_leaves(lambda s: s[0], last)

    return in_torch(reference)


def quantizing(x, states, weight_ih, weight_hh, bias_ih, bias_hh):
    def rounded(x):
        codes, scale, zero_point = dynamic_quantize_linear(x)
        return (codes.astype(x.dtype) - zero_point) * scale

    (h, c), outputs = states, []
    for now in rounded(x).swapaxes(0, 1):
        gates = now @ weight_ih.T + bias_ih + rounded(h) @ weight_hh.T + bias_hh
        (admit, forget, _, show), new = np.split(1 / (1 + np.exp(-gates)), 4, 1), np.tanh(np.split(gates, 4, 1)[2])
        c = forget * c + admit * new
        outputs.append(h := show * np.tanh(c))
    return np.stack(outputs, 1), (h, c)


step, sequence, lengths = normal(2, 4), normal(2, 3, 4), np.array([2, 3])
h, c = normal(2, 5), normal(2, 5, seed=1)
two_by_two = [weights(4, inputs, seed) for seed, inputs in enumerate((4, 4, 10, 10))]
projected = [
    [ih, hh[:, :2].copy(), *biases, normal(5, 2, seed=seed)]
    for seed, (ih, hh, *biases) in enumerate([weights(4, 4), weights(4, 2, 1)])
]

SAMPLES = [
    Case(pk.simple_rnn_cell, step, h, *weights(1), reference=cell("rnn_tanh_cell")),
    Case(pk.gru_cell, step, h, *weights(3), reference=cell("gru_cell")),
    Case(pk.lstm_cell, step, (h, c), *weights(4), reference=cell("lstm_cell")),
    Case(pk.simple_rnn, sequence, h, *weights(1), reference=layer("RNN_TANH")),
    Case(pk.gru, sequence, h, *weights(3), sequence_length=lengths, reference=layer("GRU")),
    Case(pk.lstm, sequence, (h, c), *weights(4), reference=layer("LSTM")),
    Case(quantizing_lstm, sequence, (h, c), *weights(4), reference=quantizing).checked_with(derivatives=0),
    Case(pk.rnn, sequence, normal(1, 2, 5), [weights(1)], "RNN_TANH", reference=in_torch(stacked)),
    Case(pk.rnn, sequence, None, two_by_two, "LSTM", True, lengths, reference=in_torch(stacked)).checked_with(
        derivatives=1
    ),
    Case(pk.rnn, sequence, None, projected, reference=in_torch(stacked)).checked_with(derivatives=1),
]
