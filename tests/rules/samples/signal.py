import numpy as np
import scipy.signal

from prim_rules import signal as rules
from tests.rules.sample_arrays import in_float64, normal
from tests.rules.sample_table import Case


def dft(x, length=None, axis=-2, inverse=False, onesided=False):
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    transform = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = transform(signal, length, axis % x.ndim)
    return np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(x.dtype)


def stft(x, frame_step, frame_length, window=None, onesided=True):
    frames = np.stack([x[:, at : at + frame_length] for at in range(0, x.shape[1] - frame_length + 1, frame_step)], 1)
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


def cosine_window(size, coefficients, periodic=True):
    return scipy.signal.windows.general_cosine(size, coefficients, sym=not periodic).astype(np.float32)


SAMPLES = [
    Case(rules.dft, normal(3, 7, 1), reference=dft),
    Case(rules.dft, normal(5, 3, 2), 8, axis=0, inverse=True, reference=dft),
    Case(rules.dft, normal(3, 7, 1), 6, onesided=True, reference=dft),
    Case(rules.dft, normal(3, 5, 2), inverse=True, onesided=True, reference=dft),
    Case(rules.dft, normal(3, 5, 2), 7, inverse=True, onesided=True, reference=dft),
    Case(rules.stft, normal(3, 17, 1), 3, 6, normal(6), reference=stft),
    Case(rules.stft, normal(3, 9, 2), 2, 4, onesided=False, reference=stft),
    Case(
        rules.stft, 300 * normal(1, 9, 1, dtype="float16"), 2, 4, normal(4, dtype="float16"), reference=in_float64(stft)
    ),
    Case(rules.cosine_window, 9, (0.42, 0.5, 0.08), reference=cosine_window),
    Case(rules.cosine_window, 8, (0.54, 0.46), periodic=False, reference=cosine_window),
]


def mel_filters(rate, lowest, highest, bands, length):
    mels = np.linspace(*(2595 * np.log10(1 + float(x) / 700) for x in (lowest, highest)), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    triangles = [np.interp(np.arange(length // 2 + 1), corners[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return np.stack(triangles, 1).astype(np.float32)


SAMPLES += [Case(rules.mel_filters, np.array(8000), np.array(100), np.array(4000), 4, 64, reference=mel_filters)]
