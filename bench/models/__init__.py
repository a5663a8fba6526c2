"""Pretrained models. pirkit, onnxruntime, OpenVINO and JAX run one ONNX file; PyTorch runs its source."""

from bench.models import gpt2, minilm, minilm_training, others, vision

CASES = [*minilm.CASES, *gpt2.CASES, *vision.CASES, *others.CASES, *minilm_training.CASES]
