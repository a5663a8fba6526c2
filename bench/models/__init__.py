"""Pretrained models. pirkit, onnxruntime and JAX run one ONNX file; PyTorch runs the model that it came from."""

from bench.models import gpt2, minilm, minilm_training, vision

CASES = [*minilm.CASES, *gpt2.CASES, *vision.CASES, *minilm_training.CASES]
