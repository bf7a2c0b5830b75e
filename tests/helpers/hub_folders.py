"""Small Hugging Face folders with a tokeniser, and their artifacts, each made once in this process."""

import string
import tempfile
from functools import cache
from pathlib import Path

import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from compiler import pipeline
from compiler.request.job import Job
from sweeps.huggingface_models import small_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "good", "bad", *string.ascii_lowercase]
WORDS += [*(f"##{letter}" for letter in string.ascii_lowercase), *string.punctuation]
TEXTS = ["The film was good.", "bad", "", 'Déjà vu, "again";\n=1+1 <b>', "the film was bad " * 4, "NaN", "12"]
LABELS = {0: "négatif", 1: 'a "b"', 2: "positive"}
MOST_TOKENS = 40
_made = tempfile.TemporaryDirectory(prefix="neo-hub-")


def tokenizer():
    return transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}, model_max_length=MOST_TOKENS)


def save_text_model(name, folder, **settings):
    model = small_model(name, max_position_embeddings=MOST_TOKENS, **settings)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def save_sentence_model(folder, pooling, *later, **settings):
    save_text_model("ErnieModel", folder / ".encoder")
    encoder = modules.Transformer(str(folder / ".encoder"), max_seq_length=12)
    model = SentenceTransformer(modules=[encoder, modules.Pooling(32, pooling), *later], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


@cache
def built(name):
    """The folder of a classifier, one that padding upsets, a bare encoder or a sentence model; and its artifact."""
    folder = Path(_made.name, name)
    if name == "sentences":
        save_sentence_model(folder, "mean", modules.Normalize())
    elif name == "features":
        save_text_model("ErnieModel", folder)
    else:
        kind = {"classifier": "Bert", "mixing": "ConvBert"}[name]
        save_text_model(f"{kind}ForSequenceClassification", folder, id2label=LABELS)
    (work := Path(_made.name, f"{name}-work")).mkdir()
    return folder, pipeline.compile_job(Job.create(folder), work, lambda *progress: None).artifact
