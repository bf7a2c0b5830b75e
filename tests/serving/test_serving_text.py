"""Requests of text, against transformers' pipelines and sentence-transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from compiler.runtime import Model
from compiler.runtime.files import read_tokenizer
from compiler.tables.texts import TextModel
from graphs import compile_file
from hub_folders import TEXTS, built
from servers import serving

pytestmark = pytest.mark.filterwarnings("ignore")
MODELS = ("classifier", "mixing", "features", "sentences")
PAIR = {"text": "the film", "text_pair": "was good"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in MODELS:
        shutil.copy(built(name)[1], folder / f"{name}.tar.gz")
    with serving(folder) as running:
        yield running


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], 1e-4)}
    else:
        assert isinstance(ours, list)
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other)


@pytest.mark.parametrize("name", ["classifier", "mixing"])
@pytest.mark.parametrize("parameters", [{}, {"top_k": None}, {"top_k": 2, "function_to_apply": "sigmoid"}])
def test_classification(server, name, parameters):
    classify = transformers.pipeline("text-classification", str(built(name)[0]))
    for inputs in (TEXTS[0], TEXTS, PAIR, [PAIR, TEXTS[1]]):
        assert_alike(
            server.invoke(name, {"inputs": inputs, "parameters": parameters}).json, classify(inputs, **parameters)
        )


def test_embeddings_and_features(server):
    expected = SentenceTransformer(str(built("sentences")[0]), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(server.invoke("sentences", {"inputs": TEXTS}).json, expected, atol=1e-5)
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        replies = list(pool.map(lambda text: server.invoke("sentences", {"inputs": text}).json, TEXTS))
    np.testing.assert_allclose(replies, expected[:, None], atol=1e-5)
    extract = transformers.pipeline("feature-extraction", str(built("features")[0]))
    np.testing.assert_allclose(server.invoke("features", {"inputs": TEXTS[0]}).json, extract(TEXTS[0]), atol=1e-4)
    for ours, theirs in zip(server.invoke("features", {"inputs": TEXTS}).json, extract(TEXTS), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_long_texts_and_bad_requests(server):
    long = {"inputs": "film " * 100}
    assert server.invoke("classifier", long).is_error(400, "The text has 102 tokens, and the model takes up to 40")
    classify = transformers.pipeline("text-classification", str(built("classifier")[0]))
    for parameters in ({"truncation": True}, {"truncation": True, "max_length": 5}):
        assert_alike(
            server.invoke("classifier", long | {"parameters": parameters}).json, classify(long["inputs"], **parameters)
        )
    assert server.invoke("classifier", {"inputs": ["a", 1]}).is_error(400, "must be text")
    assert server.invoke("classifier", {"inputs": "\ud800"}).is_error(400, "cannot be tokenised")
    assert server.invoke("classifier", {"inputs": "a", "parameters": {"top_k": 0}}).is_error(400, "'top_k' must be")
    assert server.invoke("sentences", {"inputs": "a", "parameters": {"top_k": 1}}).is_error(400, "'truncation'")
    assert server.invoke("classifier", {"inputs": "a"}, accept="text/csv").is_error(406, "application/json")
    ids = {key: [[1, 1]] for key in ("input_ids", "attention_mask", "token_type_ids")}
    assert np.shape(server.invoke("classifier", {"inputs": ids}).json["outputs"]) == (1, 3)


@pytest.mark.parametrize(
    ("name", "shapes"), [("classifier", [(3, 11), (1, 32)]), ("mixing", [(2, 10), (1, 11), (1, 32)])]
)
def test_texts_of_other_lengths_share_a_call_only_where_padding_is_exact(name, shapes):
    artifact = built(name)[1]
    model, calls = Model(artifact), []
    texts = TextModel(model.metadata, read_tokenizer(artifact, model.metadata))
    encoded = [texts.encode("film " * count) for count in (8, 30, 9, 8)]
    texts.answer(lambda arrays: calls.append(arrays[0].shape) or model.run(arrays), encoded)
    assert calls == shapes


def test_an_artifact_of_fixed_shape_pads_its_texts():
    folder, artifact = built("classifier")
    model, result = compile_file(folder, input_shape={"input_ids": [2, 32]})
    texts = TextModel(result.metadata, read_tokenizer(artifact, result.metadata))
    logits = texts.answer(model.run, list(map(texts.encode, TEXTS[:3])))
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS[:3], function_to_apply="none")
    np.testing.assert_allclose(np.max(logits, 1), [each["score"] for each in expected], 1e-4)


def test_a_text_on_each_line(server):
    questions = [{"inputs": TEXTS[0]}, {"inputs": TEXTS, "parameters": {"top_k": 2}}, {"inputs": "a\u2028b"}]
    body = "\n".join(json.dumps(question, ensure_ascii=False) for question in questions)
    answers = server.invoke("classifier", body, "application/jsonlines").body.splitlines()
    assert_alike(list(map(json.loads, answers)), [server.invoke("classifier", each).json for each in questions])
    assert server.invoke("classifier", f"{body}\n[1]", "application/jsonlines").is_error(400, "If one line has text")
