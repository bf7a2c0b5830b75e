"""From a framework to its loader class. Only that framework's module is imported."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator, Mapping

from compiler.errors import InputError
from compiler.loaders.base import AbstractModelLoader
from compiler.request.frameworks import TITLES, Framework, find_framework

_LOADERS = {
    Framework.ONNX: "onnx_loader.OnnxModelLoader",
    Framework.PYTORCH: "pytorch.loader.PyTorchModelLoader",
    Framework.TENSORFLOW: "tensorflow.loader.TensorflowModelLoader",
    Framework.TENSORFLOW2: "tensorflow.loader.TensorflowModelLoader",
    Framework.KERAS: "tensorflow.keras_loader.KerasModelLoader",
    Framework.TFLITE: "tflite.loader.TFLiteModelLoader",
    Framework.MXNET: "mxnet.loader.MxNetModelLoader",
    Framework.DARKNET: "darknet.loader.DarknetModelLoader",
    Framework.XGBOOST: "tabular.loader.XGBoostModelLoader",
    Framework.LIGHTGBM: "tabular.loader.LightGBMModelLoader",
    Framework.SKLEARN: "tabular.sklearn.loader.SklearnModelLoader",
    Framework.HUGGINGFACE: "huggingface.loader.HuggingFaceModelLoader",
    Framework.CTRANSLATE2: "ctranslate2.loader.CTranslate2ModelLoader",
}

# The extra in `setup.cfg`, and the modules that it brings.
_EXTRAS = {
    Framework.PYTORCH: ("pytorch", ("torch", "onnxscript")),
    Framework.TENSORFLOW: ("tensorflow", ("tensorflow", "tf_keras", "tf2onnx")),
    Framework.TENSORFLOW2: ("tensorflow", ("tensorflow", "tf_keras", "tf2onnx")),
    Framework.KERAS: ("keras", ("tensorflow", "tf_keras", "tf2onnx", "keras")),
    Framework.TFLITE: ("tflite", ("ai_edge_litert",)),
    Framework.XGBOOST: ("xgboost", ("xgboost",)),
    Framework.LIGHTGBM: ("lightgbm", ("lightgbm",)),
    Framework.SKLEARN: ("sklearn", ("sklearn", "lz4", "pandas")),
    Framework.HUGGINGFACE: ("huggingface", ("torch", "onnxscript", "transformers")),
    Framework.CTRANSLATE2: ("ctranslate2", ("ctranslate2",)),
}


def require_extra(framework: Framework) -> None:
    extra, modules = _EXTRAS.get(framework, ("", ()))
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise InputError(
            f"Framework cannot load {TITLES[framework]} models. "
            f"The {extra} extra is not installed; add it with: pip install 'neo-compile[{extra}]'"
        )


def get_model_loader_for_framework(framework: Framework | str) -> type[AbstractModelLoader]:
    framework = find_framework(framework)
    require_extra(framework)
    module, _, name = _LOADERS[framework].rpartition(".")
    return getattr(importlib.import_module(f"compiler.loaders.{module}"), name)


class _Loaders(Mapping[Framework | str, type[AbstractModelLoader]]):
    def __getitem__(self, framework: Framework | str) -> type[AbstractModelLoader]:
        if framework not in self:
            raise KeyError(framework)
        return get_model_loader_for_framework(framework)

    def __contains__(self, framework: object) -> bool:
        return str(framework).strip().lower() in _LOADERS

    def __iter__(self) -> Iterator[Framework]:
        return iter(_LOADERS)

    def __len__(self) -> int:
        return len(_LOADERS)


FRAMEWORK_TO_MODEL_LOADER = _Loaders()
