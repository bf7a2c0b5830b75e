"""Generators behind `serve`, against transformers and `Generator`."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
import soundfile

from commands import wait_for
from compiler.loaders.sample_texts import hum
from compiler.runtime import Generator
from compiler.serving.failures import Refusal
from compiler.serving.sentences import translate_all
from compiler.serving.triton_export import export_triton
from generators import TEXTS, built, expected_text, joined, sentences, translate
from servers import place, serving

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = {"max_new_tokens": 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = place(tmp_path_factory.mktemp("served"), "double")
    for name in ("chat", "whisper", "translator"):
        shutil.copytree(built(name)[1], folder / name)
    with serving(
        folder, "--max-new-tokens", 9000, "--max-input-tokens", 9000, "--max-queue", 40, "--idle-unload", 1
    ) as running:
        yield running


def events(body):
    return [json.loads(line.removeprefix(b"data: ")) for line in body.split(b"\n\n") if line]


def test_texts_lines_and_chats(server):
    expected = [{"generated_text": expected_text("chat", text, **SHORT)} for text in TEXTS]
    assert server.invoke("chat", {"inputs": TEXTS, "parameters": SHORT}).json == expected
    lines = "".join(json.dumps({"inputs": text, "parameters": SHORT}) + "\n" for text in TEXTS)
    assert list(map(json.loads, server.invoke("chat", lines, "application/jsonlines").body.splitlines())) == [
        [it] for it in expected
    ]
    (full,) = server.invoke(
        "chat", {"inputs": "a", "parameters": SHORT | {"return_full_text": True, "details": True}}
    ).json
    assert (
        full["generated_text"] == "a" + expected[1]["generated_text"] and full["details"]["finish_reason"] == "length"
    )
    messages = [{"role": "user", "content": "Hello"}]
    reply = server.invoke("chat", {"inputs": messages}).json
    assert reply == [{"generated_text": expected_text("chat", messages, max_new_tokens=256)}]
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
    client = boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{server.port}", **keys)
    body = json.dumps({"inputs": TEXTS, "parameters": SHORT})
    assert (
        json.load(client.invoke_endpoint(EndpointName="chat", Body=body, ContentType="application/json")["Body"])
        == expected
    )


def test_a_stream(server):
    reply = server.invoke(
        "chat", {"inputs": TEXTS[2], "parameters": {"max_new_tokens": 40}, "stream": True}, Accept="text/event-stream"
    )
    *early, last = events(reply.body)
    assert reply.headers["content-type"] == "text/event-stream" and len(early) > 3
    text = "".join(event["token"]["text"] for event in (*early, last))
    assert text == last["generated_text"] == expected_text("chat", TEXTS[2], max_new_tokens=40)


def start_endless(server, stream):
    client = server.socket()
    parameters = {"min_new_tokens": 9000, "max_new_tokens": 9000, "num_beams": 1 if stream else 16}
    body = json.dumps({"inputs": "a " * 8000, "parameters": parameters, "stream": stream}).encode()
    client.sendall(
        b"POST /models/translator/invoke HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(body), body)
    )
    return client


def test_requests_join_a_running_batch_and_a_client_that_leaves_frees_its_place(server):
    inputs = sentences(30)
    expected = [[{"generated_text": joined(it.hypotheses[0])}] for it in translate(built("translator")[0], inputs)]
    with start_endless(server, stream=False):
        wait_for(lambda: server.metric("neo_queued_requests", model="translator") == 1)
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda tokens: server.invoke("translator", {"inputs": " ".join(tokens)}).json, inputs)
            assert list(replies) == expected
        assert server.metric("neo_queued_requests", model="translator") == 1
        with start_endless(server, stream=True) as streaming:
            assert b"200 OK" in streaming.recv(1000)
    wait_for(lambda: server.metric("neo_requests_total", model="translator", status="499") == 2)
    wait_for(lambda: not server.metric("neo_model_loaded", model="translator"))


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("chat", {"text": "a"}, "must be like"),
        ("chat", {"inputs": 5}, "this one is 5"),
        ("chat", {"inputs": ["a", "b"], "stream": True}, "Only one input"),
        ("chat", {"inputs": "a" * 400, "stream": True}, "400 tokens, and the model takes up to 330"),
        ("chat", {"inputs": ["a"] * 1025}, "over the limit of 1,024"),
        ("chat", {"inputs": "a", "parameters": {"typical_p": 0.5}}, "'typical_p' is not supported"),
        ("chat", {"inputs": "a", "parameters": {"max_new_tokens": 9001}}, "--max-new-tokens"),
        ("chat", {"inputs": "a", "parameters": {"max_new_tokens": "9"}}, "whole number"),
        ("chat", {"inputs": "a", "parameters": {"num_beams": 17}}, "limit of 16"),
        ("translator", {"inputs": "a " * 9001}, "9,001 tokens, over this server's limit of 9,000"),
    ],
)
def test_bad_requests(server, model, body, message):
    assert server.invoke(model, body).is_error(400, message)
    assert server.invoke(model, {"inputs": []}).json == []


def test_a_recording(server):
    audio = hum(1, 12000)
    soundfile.write(file := io.BytesIO(), np.stack([audio, audio], 1), 16000, "FLOAT", format="WAV")
    with Generator(built("whisper")[1]) as model:
        assert server.invoke("whisper", file.getvalue(), "audio/wav").json == {
            "generated_ids": model.generate([audio])[0].ids
        }
    assert server.invoke("whisper", b"RIFF and no more", "audio/wav").is_error(400, "Cannot read the audio")
    assert server.invoke("whisper", {"inputs": "a"}).is_error(415, "audio/wav")
    assert server.invoke("double", file.getvalue(), "audio/wav").is_error(415, "takes no sound")


def test_tritons_requests_each_get_their_own_sentences(tmp_path):
    folder, artifact = built("translator")
    config = (export_triton(artifact, tmp_path, "translator", 64) / "config.pbtxt").read_text()
    assert config.count("TYPE_STRING") == 2 and "INPUT_TEXT_TOKENIZED" in config and "dynamic_batching" in config
    given = np.array([" ".join(tokens).encode() for tokens in sentences(7)] + [b" "], object)
    expected = np.array([joined(it.hypotheses[0]).encode() for it in translate(folder, sentences(7))] + [b""], object)
    with Generator(artifact) as model:
        first, bad, last = translate_all(
            model, [given[:2, None], np.array([[b"\xff"]], object), given[2:].reshape(2, 3)]
        )
    assert first.tolist() == expected[:2, None].tolist() and last.tolist() == expected[2:].reshape(2, 3).tolist()
    assert isinstance(bad, Refusal) and bad.status == 400
