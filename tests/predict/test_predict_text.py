"""A column of text, against transformers' pipeline and sentence-transformers."""

import numpy as np
import pandas as pd
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from hub_folders import TEXTS, built
from predictions import predicted, refused, save

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_classified(result, expected):
    assert result["label"].to_pylist() == [each["label"] for each in expected]
    np.testing.assert_allclose(result["score"], [each["score"] for each in expected], 1e-4)


@pytest.mark.parametrize("name", ["classifier", "mixing"])
def test_a_classifier_on_csv(name, tmp_path):
    folder, artifact = built(name)
    pd.DataFrame({"id": range(len(TEXTS)), "review": TEXTS}).to_csv(tmp_path / "in.csv", index=False)
    result = predicted(artifact, tmp_path / "in.csv", "--keep", "id", says="Input 'text' takes 'review'")
    assert result.column_names == ["id", "label", "score", "logits"]
    assert_classified(result, transformers.pipeline("text-classification", str(folder))(TEXTS))


def test_pairs_long_texts_and_ids(tmp_path):
    folder, artifact = built("classifier")
    classify = transformers.pipeline("text-classification", str(folder))
    table = save(tmp_path / "in.parquet", {"q": ["good", "film " * 50], "a": ["bad", "was"]})
    assert "Choose one with --map text=COLUMN" in refused(artifact, table)
    maps = ["--map", "text=q", "--map", "text_pair=a"]
    assert "row 2: the text has 54 tokens, and the model takes up to 40. --truncate" in refused(artifact, table, *maps)
    pairs = [{"text": "good", "text_pair": "bad"}, {"text": "film " * 50, "text_pair": "was"}]
    assert_classified(predicted(artifact, table, *maps, "--truncate"), classify(pairs, truncation=True))
    assert "row 2: column 'text' is null" in refused(artifact, save(tmp_path / "null.parquet", {"text": ["a", None]}))
    ids = save(tmp_path / "ids.parquet", {"input_ids": [[2, 8, 3]], "token_type_ids": [[0, 0, 0]], "text": ["unused"]})
    assert predicted(artifact, ids).column_names == ["logits"]


def test_embeddings(tmp_path):
    folder, artifact = built("sentences")
    result = predicted(artifact, save(tmp_path / "in.parquet", {"text": TEXTS, "other": TEXTS[::-1]}))
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(result["sentence_embedding"].to_pylist(), expected, atol=1e-5)
