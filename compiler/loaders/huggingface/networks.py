"""Builds a folder's network with its own library, from local files alone."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from compiler.errors import InputError, missing_extra
from compiler.loaders.huggingface.folder import CONFIG, read_json, weight_files
from compiler.runtime.names import show_names

_FIRST_OUTPUTS = ("sentence_embedding", "logits", "last_hidden_state")
_POOLED = "pooler_output"
# A configuration may ask for these, but they are not among the model's answers.
_NO_EXTRAS = {"output_attentions": False, "output_hidden_states": False, "use_cache": False, "return_dict": True}


class Network(torch.nn.Module):
    """Takes the inputs that `names` lists, and gives its outputs by name, with the main one first."""

    wrapped = "model."  # left out of the layers' names

    def __init__(self, model: Any, left_out: Sequence[str] = ()) -> None:
        super().__init__()
        self.model = model
        self.left_out = left_out
        self.names: Sequence[str] = ()

    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.model(**inputs)

    def forward(self, *inputs: Any) -> dict[str, Any]:
        results = self.outputs(dict(zip(self.names, inputs, strict=True)))
        names = dict.fromkeys([*(name for name in _FIRST_OUTPUTS if name in results), *results])
        tensors = {name: results[name] for name in names if isinstance(results[name], torch.Tensor)}
        return {name: tensor for name, tensor in tensors.items() if name not in self.left_out}


class _TimmNetwork(Network):
    def outputs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"logits" if self.model.num_classes else _POOLED: self.model(*inputs.values())}


@dataclass(frozen=True)
class Built:
    network: Network
    library: str  # with its version
    config: Any  # its attributes are transformers'
    parameters: Sequence[str]  # the inputs that the network can take


def read_weights(folder: Path) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for path in weight_files(folder):
        is_pickle = path.suffix == ".bin"
        weights |= torch.load(path, "cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(path)
    return weights


def _timm(folder: Path, config: Mapping[str, Any]) -> Built:
    if importlib.util.find_spec("timm") is None:
        raise missing_extra("A timm model", "timm")
    import timm

    name = config["architecture"]
    if not timm.is_model(name) or ":" in name:  # a prefix would have timm fetch it
        raise InputError(f"timm {timm.__version__} has no architecture {name!r}.")
    arguments = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    arguments |= config.get("model_args", {})
    if fetching := {"pretrained", "checkpoint_path"} & arguments.keys():
        raise InputError(f"The model_args in {CONFIG} have {show_names(sorted(fetching))}, so they name other weights.")
    model = timm.create_model(name, pretrained_cfg_overlay=config.get("pretrained_cfg", config), **arguments)
    model.load_state_dict(read_weights(folder))
    channels, *size = model.pretrained_cfg["input_size"]
    labels = config.get("label_names")
    settings = transformers.PretrainedConfig(num_channels=arguments.get("in_chans", channels), image_size=size)
    settings.id2label = dict(enumerate(labels)) if isinstance(labels, list) else None
    return Built(_TimmNetwork(model).eval(), f"timm {timm.__version__}", settings, ["pixel_values"])


def _model_class(
    config: Mapping[str, Any], encoder_only: bool, require_trust: Callable[[str], None]
) -> tuple[Any, bool]:
    """The class that loads the model, and whether it runs the folder's own code."""
    name = str((config.get("architectures") or ["AutoModel"])[0])
    own_code = {auto: place for auto, place in config.get("auto_map", {}).items() if auto.startswith("AutoModel")}
    if own_code:
        require_trust(f"code of its own ({next(iter(own_code.values()))})")
        if elsewhere := [place for place in config["auto_map"].values() if "--" in str(place)]:
            raise InputError(f"The model's code is in another repository ({elsewhere[0]}). Copy it into the folder.")
        matching = (auto for auto, place in own_code.items() if str(place).endswith(f".{name}") and not encoder_only)
        return getattr(transformers, next(matching, "AutoModel")), True
    kind = config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no model_type {kind!r}, which {CONFIG} gives.")
    if encoder_only:
        has_decoder = config.get("is_encoder_decoder") or "t5" in str(kind)
        return transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel, False
    found = getattr(transformers, name, None)
    if name != "AutoModel" and not (inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel)):
        raise InputError(
            f"The model's class, {name!r}, is not one of transformers', and the folder has no code for it. "
            "Export the model with torch.export, and compile that file."
        )
    return found, False


def load_pretrained(kind: Any, folder: Path, config: Mapping[str, Any], trusted: bool) -> tuple[Any, bool]:
    """The model in float32, and whether the folder lacks its pooler."""
    if "quantization_config" in config:
        raise InputError("The model has a quantization_config, which is not supported. Compile the float model.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The implementation is named here, since one that the folder names may be code to download.
    settings = {"local_files_only": True, "trust_remote_code": trusted, "attn_implementation": None}
    settings["ignore_mismatched_sizes"] = True  # so that they are listed
    model, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **settings)
    if unfit := sorted(name for name, *_ in found["mismatched_keys"]):
        raise InputError(f"The shapes of {show_names(unfit)} in the weights are not those that {CONFIG} gives.")
    missing = sorted(found["missing_keys"])
    lacks_pooler = any(key.startswith("pooler.") for key in missing)
    # The library fills missing weights with random numbers. Only training uses a mask's embedding.
    if missing := [key for key in missing if not key.startswith("pooler.") and not key.endswith("masked_spec_embed")]:
        raise InputError(f"The folder has no weights for {show_names(missing)}, which a {type(model).__name__} needs.")
    return model, lacks_pooler


def _transformer(
    folder: Path, config: Mapping[str, Any], encoder_only: bool, require_trust: Callable[[str], None]
) -> Built:
    kind, trusted = _model_class(config, encoder_only, require_trust)
    model, lacks_pooler = load_pretrained(kind, folder, config, trusted)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.update({key: value for key, value in _NO_EXTRAS.items() if hasattr(part.config, key)})
    network = Network(model, [_POOLED] if lacks_pooler else []).eval()
    parameters = list(inspect.signature(model.forward).parameters)
    return Built(network, f"transformers {transformers.__version__}", model.config, parameters)


def build_network(folder: Path, encoder_only: bool, require_trust: Callable[[str], None]) -> Built:
    config = read_json(folder / CONFIG)
    if "architecture" in config and "model_type" not in config:
        return _timm(folder, config)
    return _transformer(folder, config, encoder_only, require_trust)
