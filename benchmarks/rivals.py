"""ONNX Runtime and OpenVINO at their best settings: fixed shapes, every graph optimisation, float32 by default."""

import os
import sys

import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then falls back to a stub that sends nothing


def _with_shapes(path, shapes):
    model = onnx.load(path)
    inputs = [value for value in model.graph.input if value.name in shapes]  # weights listed there cannot be folded
    del model.graph.input[:]
    for value in inputs:
        for dim, extent in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = extent
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    del model.graph.value_info[:]
    return model.SerializeToString()


def onnx_runtime(path, shapes, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(_with_shapes(path, shapes), options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino(path, shapes, threads, precision="f32"):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(shapes)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs).to_tuple()


RIVALS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
