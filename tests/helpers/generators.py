"""Small random models that generate text, and their artifacts, each made once in this process."""

import tempfile
from functools import cache
from pathlib import Path

import ctranslate2
import numpy as np
import tokenizers
import torch
import transformers

from compiler import pipeline
from compiler.request.job import Job

SIZE = 280  # a few more ids than the tokeniser has
LIMIT = 330
TEXTS = ["The film was good.", "a", 'Déjà vu, "again" =1+1 <b> 東京', "so it goes " * 6]
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<s>me:{% endif %}"
WORDS = ["<blank>", "<s>", "</s>", "<unk>", *"abcdefghijkl", "é", "m@@", "n@@", "東@@"]
WINDOW = 16000  # of the small Whisper, in samples
torch.set_num_threads(1)  # the models are tiny, and other tests share the cores
_made = tempfile.TemporaryDirectory(prefix="neo-generators-")

_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": SIZE}
_LLAMA = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "max_position_embeddings": LIMIT}
_LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 2}
_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 40, "decoder_ffn_dim": 50}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
_T5 = {"d_model": 32, "d_kv": 12, "d_ff": 40, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
_SIZES = {
    "T5ForConditionalGeneration": _T5,
    "MT5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART | {"max_position_embeddings": LIMIT},
    "MarianMTModel": _BART | {"max_position_embeddings": LIMIT, "decoder_start_token_id": 0, "forced_eos_token_id": 2},
    "GPT2LMHeadModel": {"n_embd": 36, "n_layer": 2, "n_head": 3, "n_positions": LIMIT},
    "WhisperForConditionalGeneration": _BART
    | {"max_source_positions": 50, "max_target_positions": 40, "num_mel_bins": 16, "decoder_start_token_id": 201}
    | {"eos_token_id": 200, "begin_suppress_tokens": None},
}


def small_model(name, **settings):
    """Its weights are large enough for every part to matter, and none is left at 0 or 1."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**_SPECIAL | _SIZES.get(name, _LLAMA) | settings)).eval()
    for key, weights in [*model.named_parameters(), *((k, w) for k, w in model.named_buffers() if "logits_bias" in k)]:
        if name != "MarianMTModel" or "embed_positions" not in key:
            is_scale = weights.ndim == 1 and key.endswith("weight")
            weights.data.normal_(1 if is_scale else 0, 0.2)
    return model


def byte_tokenizer(ends=False):
    letters = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    if ends:
        inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.TokenizersBackend(tokenizer_object=inner, chat_template=None if ends else CHAT, **special)


def small_whisper():
    model = small_model("WhisperForConditionalGeneration")
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=201,
        eos_token_id=200,
        pad_token_id=200,
        max_length=40,
        is_multilingual=True,
        lang_to_id={"<|en|>": 202, "<|de|>": 203, "<|fr|>": 204},
        task_to_id={"translate": 205, "transcribe": 206},
        forced_decoder_ids=[[1, None], [2, 206]],
        no_timestamps_token_id=228,
        max_initial_timestamp_index=10,
        suppress_tokens=list(range(201, 228)),
        begin_suppress_tokens=[5, 200],
    )
    return model


def translator_spec(seed=0, size=16, **settings):
    """A CTranslate2 translator with two heads and random weights."""
    spec = ctranslate2.specs.TransformerSpec.from_config((1, 2), 2, **settings)
    random = np.random.default_rng(seed)

    def normal(*shape, mean=0):
        return random.normal(mean, 0.4, shape).astype("f4")

    def fill(linear, outputs, inputs=size):
        linear.weight, linear.bias = normal(outputs, inputs), normal(outputs)

    def fill_norms(part, path, value):
        if path.endswith(("gamma", "beta")):
            setattr(part, path.rpartition("/")[2], normal(size, mean=path.endswith("gamma")))

    for stack in (spec.encoder, spec.decoder):
        for layer in stack.layer:
            own, ffn = layer.self_attention, layer.ffn
            counts = [(own.linear[0], 3), (own.linear[1], 1), (ffn.linear_0, 2)]
            counts += zip(layer.attention.linear, (1, 2, 1), strict=True) if stack is spec.decoder else ()
            for linear, count in counts + ([(ffn.linear_0_noact, 2)] if settings.get("ffn_glu") else []):
                fill(linear, count * size)
            fill(ffn.linear_1, size, 2 * size)
            if settings.get("relative_attention_bias"):
                own.relative_attention_bias, own.relative_attention_max_distance = normal(8, 2), np.int32(20)
            if settings.get("with_relative_position"):
                own.relative_position_keys = own.relative_position_values = normal(5, size // 2)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = normal(len(WORDS), size)
    fill(spec.decoder.projection, len(WORDS))
    spec.decoder.projection.bias[2] += 1  # so that sentences end
    ctranslate2.specs.model_spec.visit_spec(spec, fill_norms)
    spec.register_source_vocabulary(WORDS)
    spec.register_target_vocabulary(WORDS)
    return spec


def save_translator(spec, folder, quantization=None):
    folder.mkdir(exist_ok=True)
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))
    return folder


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [random.choice(WORDS[4:], random.integers(1, 20)).tolist() for _ in range(count)]


def translate(folder, tokens, **options):
    return ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=1).translate_batch(
        tokens, **options
    )


def joined(tokens):
    return " ".join(tokens).replace("@@ ", "").removesuffix("@@")


def compile_folder(folder, target="host", **options):
    """Returns the unpacked artifact, and the pipeline's result."""
    work = Path(tempfile.mkdtemp(dir=_made.name))
    return work / "artifact", pipeline.compile_job(
        Job.create(folder, target=target, **options), work, lambda *progress: None
    )


@cache
def built(name):
    """The folder of a "chat" model, a "bart", a "whisper" or a CTranslate2 "translator"; and its unpacked artifact."""
    folder = Path(_made.name, name)
    if name == "translator":
        save_translator(translator_spec(), folder)
    elif name == "whisper":
        small_whisper().save_pretrained(folder)
    else:
        small_model({"chat": "LlamaForCausalLM", "bart": "BartForConditionalGeneration"}[name]).save_pretrained(folder)
        byte_tokenizer(ends=name == "bart").save_pretrained(folder)
    return folder, compile_folder(folder)[0]


@cache
def source_model(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(
        folder, dtype=torch.float32
    )


def generated(model, ids, **options):
    """What transformers gives, without the prompt and the end token."""
    given = torch.tensor([ids])
    new = model.generate(given, attention_mask=torch.ones_like(given), **options)[0].tolist()
    new = new[1 if model.config.is_encoder_decoder else len(ids) :]
    ends = np.ravel(options.get("eos_token_id", model.generation_config.eos_token_id))
    return new[:-1] if new[-1] in ends else new


def expected_text(name, text, **options):
    folder, _ = built(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = (
        tokenizer.encode(text)
        if isinstance(text, str)
        else tokenizer.apply_chat_template(text, add_generation_prompt=True, return_dict=False)
    )
    return tokenizer.decode(generated(source_model(folder), ids, **options), skip_special_tokens=True)
