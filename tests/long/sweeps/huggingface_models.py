"""Compiles small random models of widely used architectures from their folders, and compares them with transformers."""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

from compiler.errors import CompileError, InputError
from compiler.importer.tvm_startup import load_tvm
from graphs import compile_file
from sweeps.ledger import Outcome, known_refusals, run_sweep

REFUSALS = known_refusals(Path(__file__).with_name("huggingface_refusals.txt"))
SMALL = {
    **dict.fromkeys(("hidden_size", "dim", "d_model", "embedding_size", "pooler_hidden_size", "projection_dim"), 32),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    "vocab_size": 120,
    "image_size": 64,
    "initializer_range": 0.1,
}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 24, 32]}
WAVES = {
    "conv_dim": [16] * 3,
    "conv_stride": [5, 2, 2],
    "conv_kernel": [10, 3, 2],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWERS = {
    "text_config": TOWER | IDS | {"vocab_size": 120},
    "vision_config": TOWER | {"image_size": 64, "patch_size": 16},
}
WINDOWS = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}

# Each class, with what its configuration needs beyond SMALL.
CASES = {
    "AlbertForSequenceClassification": {},
    "BertForSequenceClassification": {},
    "BartForSequenceClassification": {},
    "CamembertForTokenClassification": {},
    "CLIPTextModelWithProjection": IDS,
    "ConvBertForSequenceClassification": {},
    "Data2VecTextModel": {},
    "DebertaForSequenceClassification": RELATIVE,
    "DebertaV2ForSequenceClassification": RELATIVE | {"position_buckets": 8, "share_att_key": True},
    "DistilBertForQuestionAnswering": {},
    "ElectraForTokenClassification": {},
    "ErnieModel": {},
    "EsmModel": {"position_embedding_type": "rotary", "pad_token_id": 1, "mask_token_id": 3, "token_dropout": True},
    "LayoutLMForTokenClassification": {},
    "LongformerModel": {"attention_window": 8},
    "MegatronBertModel": {},
    "MobileBertForSequenceClassification": {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    "ModernBertForSequenceClassification": IDS | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8},
    "MPNetModel": {},
    "NomicBertModel": {"head_dim": 16},
    "Qwen3Model": {"head_dim": 16, "num_key_value_heads": 1},
    "RobertaForMaskedLM": {},
    "RoFormerModel": {},
    "SqueezeBertModel": {},
    "T5EncoderModel": {"d_kv": 16},
    "XLMRobertaForSequenceClassification": {},
    "BeitForImageClassification": {"use_relative_position_bias": True},
    "CLIPModel": TOWERS,
    "ConvNextForImageClassification": STAGES,
    "ConvNextV2ForImageClassification": STAGES,
    "DeiTForImageClassification": {},
    "Dinov2Model": {"patch_size": 16},
    "EfficientNetForImageClassification": {"width_coefficient": 0.2, "depth_coefficient": 0.3, "hidden_dim": 256},
    "MobileNetV1ForImageClassification": {"depth_multiplier": 0.25},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.25},
    "MobileViTForImageClassification": {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8] * 7},
    "PoolFormerForImageClassification": STAGES,
    "RegNetForImageClassification": STAGES | {"groups_width": 8},
    "ResNetForImageClassification": STAGES,
    "SegformerForSemanticSegmentation": STAGES | {"num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 16},
    "SiglipVisionModel": {},
    "SwinForImageClassification": WINDOWS,
    "Swinv2ForImageClassification": WINDOWS,
    "ViTForImageClassification": {},
    "YolosForObjectDetection": {"image_size": [64, 96], "num_detection_tokens": 5},
    "ASTForAudioClassification": {"max_length": 46, "num_mel_bins": 26},
    "Data2VecAudioForCTC": WAVES | {"num_conv_pos_embeddings": 2},
    "HubertForSequenceClassification": WAVES,
    "Wav2Vec2ForCTC": WAVES,
    "Wav2Vec2BertModel": {"feature_projection_input_dim": 20, "output_hidden_size": 32},
    "WavLMModel": WAVES,
    "WhisperForAudioClassification": IDS
    | {"max_source_positions": 20, "num_mel_bins": 12, "decoder_start_token_id": 1},
}
SIZES = (
    {"batch": 1, "images": 2, "sequence": 5, "height": 64, "width": 64, "samples": 700, "frames": 4},
    {"batch": 3, "images": 1, "sequence": 40, "height": 97, "width": 128, "samples": 2345, "frames": 90},
)


def small_model(name, **settings):
    kind = getattr(transformers, name)
    own = kind.config_class().to_dict()
    small = {key: value for key, value in SMALL.items() if key in own and not isinstance(own[key], list | tuple)}
    torch.manual_seed(0)
    model = kind(kind.config_class(**small | CASES[name] | settings))
    with torch.no_grad():  # biases and scales start at values that would hide their loss
        for weights in model.parameters():
            weights += torch.randn_like(weights) * (0.1 if weights.ndim < 2 else 0.02)
    if "pixel_values" in model.main_input_name:  # batch norms get the statistics that keep activations of a usual size
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], model)
    return model.eval()


def inputs_for(specs, sizes, model):
    random = np.random.default_rng(sizes["batch"])
    inputs = {}
    for spec in specs:
        names = spec.get("dimension_names") or spec["shape"]
        shape = [sizes[name] if n < 0 else n for n, name in zip(spec["shape"], names, strict=True)]
        most = {"input_ids": 120, "token_type_ids": 2}.get(spec["name"])
        if spec["name"] == "attention_mask":
            inputs[spec["name"]] = (np.arange(shape[1]) < np.linspace(shape[1], 3, shape[0])[:, None]).astype("i8")
        elif most:
            inputs[spec["name"]] = random.integers(3 if most > 2 else 0, most, shape)
        else:
            inputs[spec["name"]] = random.standard_normal(shape, "f4")
    if "input_ids" in inputs and getattr(model.config, "eos_token_id", None) == 2:
        inputs["input_ids"][:, 2] = 2
    return inputs


def difference(artifact, model, sizes):
    inputs = inputs_for(artifact.metadata["Model"]["Inputs"], sizes, model)
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    for name, ours in zip(artifact.output_names, artifact.run(inputs), strict=True):
        theirs = expected[name].numpy()
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= 2e-4 * np.abs(theirs).max():
            return f"{name} differs at {sizes}"
    return None


def judge(name):
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        model = small_model(name)
        model.save_pretrained(folder)
        try:
            artifact, result = compile_file(Path(folder))
        except CompileError as error:
            return Outcome("refused" if isinstance(error, InputError) else "wrong", error.message)
        for sizes in SIZES:
            try:
                fault = difference(artifact, model, sizes)
            except RuntimeError as error:
                return Outcome("refused", f"at {sizes}: {error}")
            if fault:
                return Outcome("wrong", fault)
    shapes = [spec.get("dimension_names") for spec in result.metadata["Model"]["Inputs"]]
    return Outcome("right", str(shapes[-1]))


def main():
    load_tvm()
    transformers.logging.disable_progress_bar()
    return run_sweep(CASES, judge, REFUSALS)


if __name__ == "__main__":
    sys.exit(main())
