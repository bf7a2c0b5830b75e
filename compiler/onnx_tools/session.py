"""ONNX Runtime as we use it: offline, quiet, unoptimised, and on one thread so that results repeat."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any


def folder_if_needed(model: Any, folder: Path) -> Path | None:
    from onnx import external_data_helper as helper

    return folder if any(map(helper.uses_external_data, helper._get_all_tensors(model))) else None


def open_session(
    model: bytes, data_folder: Path | None = None, simplified: Path | None = None, threads: int = 1
) -> Any:
    """`simplified` is where to save the graph with its constants folded, in standard operators."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if simplified:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified)
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    if data_folder:
        options.add_session_config_entry("session.disable_prepacking", "1")  # that would copy the mapped weights
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
