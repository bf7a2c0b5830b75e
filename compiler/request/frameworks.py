"""The frameworks' names."""

from __future__ import annotations

from enum import StrEnum

from compiler.errors import InputError, did_you_mean


class Framework(StrEnum):
    """`Framework(name)` takes any case."""

    MXNET = "mxnet"
    PYTORCH = "pytorch"
    TENSORFLOW = "tensorflow"
    TENSORFLOW2 = "tensorflow2"
    ONNX = "onnx"
    XGBOOST = "xgboost"
    KERAS = "keras"
    TFLITE = "tflite"
    DARKNET = "darknet"
    SKLEARN = "sklearn"
    LIGHTGBM = "lightgbm"
    HUGGINGFACE = "huggingface"
    CTRANSLATE2 = "ctranslate2"

    @classmethod
    def _missing_(cls, value: object) -> Framework | None:
        return cls.__members__.get(str(value).strip().upper())


TITLES = {
    Framework.MXNET: "MXNet",
    Framework.PYTORCH: "PyTorch",
    Framework.TENSORFLOW: "TensorFlow",
    Framework.TENSORFLOW2: "TensorFlow",
    Framework.ONNX: "ONNX",
    Framework.XGBOOST: "XGBoost",
    Framework.KERAS: "Keras",
    Framework.TFLITE: "TFLite",
    Framework.DARKNET: "Darknet",
    Framework.SKLEARN: "scikit-learn",
    Framework.LIGHTGBM: "LightGBM",
    Framework.HUGGINGFACE: "Hugging Face",
    Framework.CTRANSLATE2: "CTranslate2",
}


def find_framework(name: Framework | str) -> Framework:
    try:
        return Framework(name)
    except ValueError:
        hint = did_you_mean(str(name).lower(), map(str, Framework), " Did you mean {}?")
        raise InputError(f"Unsupported framework {name!r}.{hint} The frameworks are: {', '.join(Framework)}.") from None
