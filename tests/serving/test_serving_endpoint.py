"""`serve` under boto3's invoke_endpoint, and its formats of JSON Lines and images."""

import io
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import boto3
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from botocore.config import Config
from transformers.image_utils import load_image

from compiler import compile_model
from compiler.artifact.signature import TensorSpec
from compiler.loaders.huggingface.image_steps import image_steps
from compiler.loaders.huggingface.networks import Built
from compiler.tables.images import prepare
from servers import CSV, FEATURES, archived, booster, forest_rows, looked_up, place, serving
from sweeps.huggingface_models import small_model

pytestmark = pytest.mark.filterwarnings("ignore")
LINES, IMAGE = "application/jsonlines", "application/x-image"
_FOLDER = tempfile.TemporaryDirectory()


@cache
def image_model():
    model = small_model("ViTForImageClassification", num_hidden_layers=1)
    processor = transformers.ViTImageProcessorPil(size={"height": 64, "width": 64})
    for part in (model, processor):
        part.save_pretrained(folder := Path(_FOLDER.name, "vit"))
    return model, processor, compile_model(folder, _FOLDER.name, verify=False).artifact


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = place(tmp_path_factory.mktemp("served"), "forest", "lookup", "odd", "triple")
    archived("double", folder / "double.tar.gz")
    shutil.copy(image_model()[2], folder / "images.tar.gz")
    with serving(folder, "--max-body=60") as running:
        yield running


def test_invoke_endpoint(server):
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    session = boto3.Session("any", "any", region_name="us-east-1")
    client = session.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{server.port}", config=config)

    def invoke(endpoint, body="1,2,3,4", **options):
        return client.invoke_endpoint(EndpointName=endpoint, Body=body, ContentType=CSV, **options)

    reply = invoke("triple", TargetModel="double.tar.gz", Accept="application/json")
    assert (json.load(reply["Body"]), reply["ContentType"]) == ([[2, 4, 6, 8]], "application/json")
    assert invoke("triple")["Body"].read().split() == [b"3.0,6.0,9.0,12.0"]
    with pytest.raises(client.exceptions.ValidationError, match="There is no model 'absent"):
        invoke("triple", TargetModel="absent.tar.gz")
    with pytest.raises(client.exceptions.ModelError) as caught:
        invoke("triple", "1,2")
    assert caught.value.response["OriginalStatusCode"] == 400 and "ClientError" in str(caught.value)


def test_concurrent_payloads_stay_within_sagemakers_limit(server):
    assert server.get("/execution-parameters").json == {
        "MaxConcurrentTransforms": 1,
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": 60,
    }


def test_a_stated_concurrency_lowers_the_payload(tmp_path):
    with serving(archived("double", tmp_path / "m.tar.gz"), env={"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "32"}) as one:
        found = one.get("/execution-parameters").json
        assert (found["MaxConcurrentTransforms"], found["MaxPayloadInMB"]) == (32, 3)
        assert one.send("POST", "/endpoints/any/invocations", [1, 2, 3, 4]).json == [[2, 4, 6, 8]]


def lines(reply):
    assert reply.status == 200 and reply.body.endswith(b"\n"), reply.body
    return list(map(json.loads, reply.body.splitlines()))


def test_json_lines(server):
    rows = forest_rows(5, seed=2)
    cells = np.where(np.isnan(rows), None, rows.astype(float)).tolist()
    forms = (cells, [{"features": row} for row in cells], [dict(zip(FEATURES, row, strict=True)) for row in cells])
    for form in forms:
        body = "\ufeff" + "\r\n".join(map(json.dumps, form)) + "\r\n\r\n"
        reply = server.invoke("forest", body, LINES)
        np.testing.assert_allclose(lines(reply), booster().inplace_predict(rows), 1e-5, 1e-5)
        assert reply.headers["content-type"] == LINES

    body = '{"ids": [1, 2], "scale": [2]}\n{"ids": [3, 3], "scale": [1]}'
    totals, negated = (y.tolist() for y in looked_up([[1, 2], [3, 3]], [[2], [1]]))
    expected = [{"total:0": total, "negated:0": ids} for total, ids in zip(totals, negated, strict=True)]
    assert lines(server.invoke("lookup", body, "application/x-ndjson")) == expected
    assert lines(server.invoke("double", "1,2,3,4\n0,0,0,1", CSV, Accept=LINES)) == [[2, 4, 6, 8], [0, 0, 0, 2]]
    assert server.invoke("double", "[1, 2, 3, 4]", LINES, Accept="application/json").json == [[2, 4, 6, 8]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [("[1,2,3,4]\n\n[1,2", "Line 3 of the body"), ("1\n2\n3\n4", "has shape [4, 1]"), (" \n", "only blank lines")],
)
def test_bad_lines(server, body, cause):
    assert server.invoke("double", body, LINES).is_error(400, cause)


def encoded(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def picture(height, width, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def test_images_as_people_save_them(server):
    model, processor, _ = image_model()
    image, turned = picture(90, 131), PIL.Image.Exif()
    turned[PIL.ExifTags.Base.Orientation] = 6
    files = [encoded(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "P", "1")]
    files += [encoded(image, "JPEG", exif=turned), encoded(image.convert("CMYK"), "JPEG"), encoded(image, "WEBP")]
    for content in files:
        with torch.no_grad():
            expected = model(**processor(load_image(PIL.Image.open(io.BytesIO(content))), return_tensors="pt")).logits
        np.testing.assert_allclose(server.invoke("images", content, IMAGE).json, expected[0], 1e-3, 1e-5)


def test_images_that_are_refused(server):
    png = encoded(picture(40, 40), "PNG")
    assert server.invoke("images", png[:200], "image/png").is_error(400, "damaged")
    assert server.invoke("images", encoded(picture(9, 9), "EPS"), IMAGE).is_error(400, "not an image")
    assert server.invoke("images", encoded(PIL.Image.new("I;16", (9, 9)), "PNG"), IMAGE).is_error(400, "8 bits")
    for side in (8000, 20_000):
        assert server.invoke("images", encoded(PIL.Image.new("1", (side, side)), "PNG"), IMAGE).is_error(413, "pixels")
    assert server.invoke("double", png, IMAGE).is_error(415, "takes only arrays")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("ViT", "DeiT", "Beit", "Bit", "CLIP", "Siglip", "Segformer", "Detr")),
        *((family, {}) for family in ("MobileNetV2", "MobileViT", "EfficientNet", "PoolFormer", "ConvNext")),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
    ],
)
def test_each_familys_preparation_is_repeated(family, settings, seed, tmp_path):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    spec = TensorSpec("pixel_values", "float32", ("batch", 3, "height", "width"))
    built = Built(None, "transformers", None, [])
    steps = image_steps(tmp_path, built, spec, trusted=False)
    for size in np.random.default_rng(seed).integers(20, 700, (6, 2)):
        expected = processor(image := picture(*size), return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(prepare(image, steps), expected, atol=2e-5)
    assert image_steps(tmp_path, built, TensorSpec("pixel_values", "float32", (1, 3, 33, 33)), trusted=False) is None
