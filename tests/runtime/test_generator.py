"""The search and the batch, through `Generator`, against transformers."""

import ctypes
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers

from commands import python
from compiler.loaders.sample_texts import hum
from compiler.runtime import Generator, Model, ModelError, Status
from generators import LIMIT, SIZE, TEXTS, WINDOW, built, expected_text, generated, source_model

pytestmark = pytest.mark.filterwarnings("ignore")


def opened(name, threads=None):
    return Generator(built(name)[1], threads)


def random_options(random, likely):
    """`likely` are tokens that the model tends to give, so that the options meet them."""

    def some(count):
        return [int(it) for it in random.choice(likely, count)]

    choices = {
        "num_beams": [1, 1, 2, 4, 7],
        "max_new_tokens": [1, 7, 25],
        "min_new_tokens": [None, None, 5],
        "length_penalty": [1.0, 0.0, 2.0, -0.5],
        "early_stopping": [False, True, "never"],
        "repetition_penalty": [1.0, 1.0, 1.5, 0.8],
        "no_repeat_ngram_size": [0, 0, 1, 2, 3],
        "renormalize_logits": [False, False, True],
        "eos_token_id": [some(1), some(1), sorted(set(some(4)))],
        "suppress_tokens": [None, None, some(3)],
        "begin_suppress_tokens": [None, some(5)],
        "bad_words_ids": [None, [some(1), likely[2:4], likely[5:8]]],
        "forced_bos_token_id": [None, None, 9],
        "forced_eos_token_id": [None, None, 11],
    }
    options = {name: values[random.integers(len(values))] for name, values in choices.items()}
    if options["max_new_tokens"] < 5:
        options["min_new_tokens"] = None
    if options["forced_eos_token_id"]:
        options["eos_token_id"] = [11, *options["eos_token_id"]]
    return options


@pytest.mark.parametrize("name", ["chat", "bart"])
def test_search_follows_transformers_rules(name, seed):
    source = source_model(built(name)[0])
    random = np.random.default_rng(seed)
    with opened(name) as model:
        for _ in range(50):
            ids = random.integers(3, SIZE, random.choice([1, 6, 31])).tolist()
            likely = model.generate([ids], min_new_tokens=12, max_new_tokens=12, repetition_penalty=1.2)[0].ids
            options = random_options(random, [it for it in likely if it not in (9, 11)])
            assert model.generate([ids], **options)[0].ids == generated(source, ids, **options), options


@pytest.mark.parametrize("name", ["chat", "bart"])
def test_defaults_scores_and_logits(name):
    source = source_model(built(name)[0])
    ids = list(range(5, 25))
    with opened(name) as model:
        assert model.generate([ids])[0].ids == generated(source, ids)
        assert model.generate([ids], max_length=30, min_length=27)[0].ids == generated(
            source, ids, max_length=30, min_length=27
        )
        options = {"num_beams": 3, "max_new_tokens": 6, "length_penalty": 0.5}
        (result,) = model.generate([ids], **options)
        theirs = source.generate(torch.tensor([ids]), return_dict_in_generate=True, output_scores=True, **options)
        assert result.score == pytest.approx(theirs.sequences_scores.item(), 1e-4) and result.finish_reason == "length"
        with torch.no_grad():
            target = [7, 2, 2, 9]  # an end token does not stop it
            given = (torch.tensor([ids]), torch.tensor([target]))
            logits = (
                source(given[0], labels=given[1]).logits[0]
                if name == "bart"
                else source(torch.hstack(given)).logits[0, -5:-1]
            )
        np.testing.assert_allclose(model.logits(ids, target), logits, atol=1e-4)
        assert model.logits(ids, []).shape == (0, SIZE)


@pytest.mark.parametrize("name", ["chat", "bart"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 5}, {"do_sample": True, "seed": 7}])
def test_a_result_does_not_depend_on_its_batch_or_the_threads(name, options, seed):
    """Scores are compared exactly. There are more beams than run at once, and prompts that take several steps."""
    random = np.random.default_rng(seed)
    inputs = [random.integers(3, SIZE, length).tolist() for length in random.choice([1, 2, 15, 16, 17, 70, 300], 40)]
    options = options | {"max_new_tokens": 18, "eos_token_id": list(range(3, 20))}
    with opened(name, 1) as alone, opened(name, 3) as model:
        expected = [alone.generate([ids], **options)[0] for ids in inputs]
        assert model.generate(inputs, **options) == expected
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda ids: model.generate([ids], **options)[0], inputs)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 6, "temperature": 3.0},
        {"top_k": 0, "top_p": 0.5},
        {"top_p": 0.8, "temperature": 0.7},
        {"min_p": 0.3},
    ],
)
def test_sampling_draws_from_transformers_distribution(options):
    count, ids = 3000, [5, 6, 7]
    options = {"do_sample": True, "max_new_tokens": 1, "eos_token_id": [], **options}
    theirs = source_model(built("chat")[0]).generate(
        torch.tensor([ids]), return_dict_in_generate=True, output_scores=True, **options | {"eos_token_id": None}
    )
    shares = theirs.scores[0][0].softmax(-1).numpy()
    with opened("chat", 1) as model:
        drawn = Counter(model.generate([ids], seed=seed, **options)[0].ids[0] for seed in range(count))
        assert len({tuple(it.ids) for it in model.generate([ids] * 30, **options)}) > 1  # without a seed, each differs
    found = np.array([drawn[id_] for id_ in range(SIZE)])
    assert not found[shares == 0].any()
    assert (np.abs(found - count * shares) <= 5 * np.sqrt(count * shares) + 1).all()


@pytest.mark.parametrize("name", ["chat", "bart"])
def test_text_tokens_and_streams(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(built(name)[0])
    with opened(name) as model:
        for text, result in zip(TEXTS, model.generate(TEXTS, max_new_tokens=40), strict=True):
            assert result.text == expected_text(name, text, max_new_tokens=40)
            assert result.tokens == [token or "" for token in tokenizer.convert_ids_to_tokens(result.ids)]
            assert model.generate([tokenizer.convert_ids_to_tokens(tokenizer.encode(text))], max_new_tokens=40) == [
                result
            ]
            pieces = list(model.stream(text, max_new_tokens=40))
            assert "".join(pieces) == result.text and all(pieces)
        assert "".join(model.stream("a", num_beams=3)) == model.generate(["a"], num_beams=3)[0].text


def test_a_chat():
    messages = [{"role": "system", "content": "Be {{ brief }}"}, {"role": "user", "content": "Hello"}]
    with opened("chat") as model:
        assert model.generate([messages])[0].text == expected_text("chat", messages)
    with opened("bart") as model, pytest.raises(ModelError, match="no chat template"):
        model.generate([messages])


def test_a_closed_stream_leaves_the_batch_and_memory_stays_flat():
    def unfinished():
        model._call("NeoStep", ctypes.byref(count := ctypes.c_int32()))
        return count.value

    def cancel_some():
        for _ in range(150):
            stream = model.stream("a" * 100, min_new_tokens=200, max_new_tokens=200)
            next(stream)
            assert unfinished() == 1
            stream.close()
            assert unfinished() == 0
        model.generate(TEXTS * 8, num_beams=4)
        return psutil.Process().memory_info().rss

    with opened("chat", 1) as model:
        assert -cancel_some() + cancel_some() < 1 << 20


def test_an_input_that_is_too_long():
    long = np.random.default_rng(0).integers(3, SIZE, LIMIT + 1).tolist()
    with opened("chat") as model:
        with pytest.raises(ModelError, match=f"Input 2 has {LIMIT + 1} tokens, and the model takes up to {LIMIT}"):
            model.generate([[5], long])
        (result,) = model.generate([long[:-3]], min_new_tokens=50, max_new_tokens=50)
        assert (len(result.ids), result.finish_reason) == (3, "length")
        assert model.generate([long], truncation=True, max_new_tokens=11) == model.generate(
            [long[11:]], max_new_tokens=11
        )
    with opened("bart") as model:
        assert model.generate([[*long, 2]], truncation=True) == model.generate([[*long[: LIMIT - 1], 2]])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("text", {}, "a list of inputs"),
        ([[SIZE]], {}, f"id {SIZE}, but the model's ids are 0 to {SIZE - 1}"),
        ([[-1]], {}, "id -1"),
        ([[1.5]], {}, "holds 1.5"),
        ([[2**40]], {}, "holds"),
        ([None], {}, "this one is None"),
        (["\ud800"], {}, "lone surrogate"),
        ([["no such token"]], {}, "'no such token' is not in"),
        ([[5]], {"num_beam": 2}, "Did you mean 'num_beams'"),
        ([[5]], {"num_beams": 0}, "num_beams must be from 1 to 64"),
        ([[5]], {"num_beams": 2, "do_sample": True}, "do_sample needs num_beams to be 1"),
        ([[5]], {"max_new_tokens": -1}, "max_new_tokens must be a whole number"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ([[5]], {"do_sample": "no"}, "true or false"),
        ([[5]], {"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        ([[5]], {"top_p": float("nan")}, "top_p must be a number"),
        ([[5]], {"suppress_tokens": [SIZE]}, "suppress_tokens has the id"),
        ([[5]], {"language": "en"}, "no language"),
        ([[5] * 9], {"max_length": 9}, "max_length is 9"),
        ([[5]], {"target_prefix": [5] * (LIMIT + 1)}, f"target has {LIMIT + 1} tokens"),
    ],
)
def test_bad_input_is_refused_and_does_no_harm(inputs, options, message):
    with opened("chat") as model:
        with pytest.raises(ModelError, match=message) as refusal:
            model.generate(inputs, **options)
        assert refusal.value.status in (Status.BAD_INPUT, Status.BAD_CALL)
        assert model.generate([[5]], max_new_tokens=2**31 - 1, suppress_tokens=list(range(SIZE)))[0].ids == []


def test_a_limit_on_memory_makes_requests_wait_their_turn(monkeypatch):
    inputs = [[number] * 300 for number in range(3, 60)]
    with opened("chat") as model:
        expected = model.generate(inputs)
    monkeypatch.setenv("NEO_MEMORY_LIMIT_MB", "1")
    with opened("chat") as model:
        assert model.generate(inputs) == expected


def test_each_class_refuses_the_others_artifact(compiled):
    with pytest.raises(ModelError, match="generates text"):
        Model(built("chat")[1])
    with pytest.raises(ModelError, match="does not generate text"):
        Generator(compiled.artifact)
    with opened("chat") as model, pytest.raises(ModelError, match=r"neo_generate\.h"):
        model._call("RunDLRModel")


def test_ids_need_only_numpy_and_the_artifacts_own_file(tmp_path):
    code = """if True:
        import runpy, sys
        sys.modules.update(compiler=None, tokenizers=None, jinja2=None)
        with runpy.run_path(sys.argv[1] + "/neo_runtime.py")["Generator"](sys.argv[1]) as model:
            (result,) = model.generate([[5, 6]])
            print(result.ids == list(model.stream([5, 6])), result.text, result.ids)
    """
    expected = generated(source_model(built("chat")[0]), [5, 6])
    assert python(code, built("chat")[1]) == f"True None {expected}"
    (shutil.copytree(built("chat")[1], tmp_path / "copy") / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match=r"tokenizer\.json does not match"):
        Generator(tmp_path / "copy")


def heard(audio, **options):
    """What transformers makes of one window, with its start tokens."""
    features = transformers.WhisperFeatureExtractor(16)(
        audio, sampling_rate=16000, max_length=WINDOW, return_tensors="pt"
    )
    model = source_model(built("whisper")[0])
    return model.generate(features.input_features, force_unique_generate_call=True, **options)[0].tolist()


@pytest.mark.parametrize("options", [{}, {"language": "german"}, {"task": "translate", "num_beams": 3}])
def test_speech(options):
    recordings = [hum(1, 7000), hum(2, WINDOW), np.zeros(100, "f4"), np.random.default_rng(0).normal(size=9000)]
    with opened("whisper") as model:
        results = model.generate(recordings, **options)
        assert [result.ids for result in results] == [
            [it for it in heard(x, **options)[4:] if it != 200] for x in recordings
        ]
        assert model.generate([np.zeros(0, "f4")])[0].ids == []
        for wrong, message in (
            (hum(0, 900) * 32768, "Divide"),
            (np.float32([np.nan]), "NaN"),
            ([1, 2], "array of floats"),
        ):
            with pytest.raises(ModelError, match=message):
                model.generate([wrong])


@pytest.mark.parametrize("beams", [1, 2])
def test_long_audio_goes_on_from_the_last_whole_segment(beams):
    audio, start, expected, zero = hum(3, 4 * WINDOW + 500), 0, [], 229
    while start < len(audio):
        ids = heard(audio[start : start + WINDOW], return_timestamps=True, language="fr", num_beams=beams)[3:]
        ids = [it for it in ids if it != 200]
        pairs = [i for i in range(1, len(ids)) if min(ids[i - 1 : i + 1]) >= zero]
        is_cut = pairs and not ids[-1] >= zero > ids[-2]
        expected += [it for it in ids[: pairs[-1] if is_cut else None] if it < zero]
        start += (ids[pairs[-1] - 1] - zero) * 320 if is_cut else WINDOW
    with opened("whisper") as model:
        assert model.generate([audio], language="fr", num_beams=beams)[0].ids == expected
        assert list(model.stream(audio, language="fr", num_beams=beams)) == expected
