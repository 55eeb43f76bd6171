"""Runs a model in onnxruntime."""

from typing import Any

from rl_bridges._extras import require_extra


def session_for(model: bytes) -> Any:
    require_extra("onnx", "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # A policy is small, and a server runs many side by side.
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
