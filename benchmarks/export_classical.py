"""Fits the suite's scikit-learn, XGBoost and LightGBM models to seeded data, and converts them."""

from collections.abc import Callable
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common import data_types as tool_types
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from benchmarks import suite

ROWS = 5000
TABLE = [None, suite.FEATURES]
CLASSES = np.array(["low", "middle", "high"])


def score_of(features: np.ndarray) -> np.ndarray:
    """Something to learn, with interactions and noise so that trees grow deep."""
    x = np.nan_to_num(features)
    noise = np.random.default_rng(1).standard_normal(len(x))
    return x[:, :10].sum(axis=1) + 2 * x[:, 10] * x[:, 11] + 3 * np.sin(2 * x[:, 12]) + noise


def class_of(features: np.ndarray) -> np.ndarray:
    return np.digitize(score_of(features), [-2, 2])


def forest(rng: np.random.Generator) -> onnx.ModelProto:
    """Numbers with gaps and a category in, named classes out, through the default ZipMap."""
    features, city = suite.records(rng, ROWS).values()
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), list(range(suite.FEATURES))
    categories = OneHotEncoder(handle_unknown="ignore"), [suite.FEATURES]
    columns = ColumnTransformer([("numbers", *numbers), ("categories", *categories)])
    pipeline = make_pipeline(columns, RandomForestClassifier(random_state=0))
    pipeline.fit(np.hstack([features, city]), CLASSES[class_of(features)])
    types = [("features", FloatTensorType(TABLE)), ("city", StringTensorType([None, 1]))]
    return skl2onnx.convert_sklearn(pipeline, initial_types=types)


def svm(rng: np.random.Generator) -> onnx.ModelProto:
    (features,) = suite.table(rng, ROWS // 5).values()
    pipeline = make_pipeline(StandardScaler(), SVC(probability=True, random_state=0))
    pipeline.fit(features, class_of(features))
    return skl2onnx.to_onnx(
        pipeline, initial_types=[("features", FloatTensorType(TABLE))], options={"zipmap": False}
    )


def text(rng: np.random.Generator) -> onnx.ModelProto:
    texts = suite.documents(rng, ROWS // 5)["text"].ravel()
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), min_df=2), LogisticRegression())
    pipeline.fit(texts, [each.count("a") > each.count("o") + 5 for each in texts])
    # ONNX Runtime would otherwise need the locale en_US.UTF-8 to be installed.
    options = {TfidfVectorizer: {"locale": "C"}, LogisticRegression: {"zipmap": False}}
    types = [("text", StringTensorType([None, 1]))]
    return skl2onnx.convert_sklearn(pipeline, initial_types=types, options=options)


def xgboost_classifier(rng: np.random.Generator) -> onnx.ModelProto:
    (features,) = suite.table_with_gaps(rng, ROWS).values()
    model = xgboost.XGBClassifier(n_jobs=1).fit(features, class_of(features))
    types = [("features", tool_types.FloatTensorType(TABLE))]
    return onnxmltools.convert_xgboost(model, initial_types=types)


def lightgbm_classifier(rng: np.random.Generator) -> onnx.ModelProto:
    (features,) = suite.table_with_gaps(rng, ROWS).values()
    model = lightgbm.LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1)
    model.fit(features, (score_of(features) > 0).astype(int))
    types = [("features", tool_types.FloatTensorType(TABLE))]
    return onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=False)


MODELS: dict[str, Callable[[np.random.Generator], onnx.ModelProto]] = {
    "sklearn-forest": forest,
    "sklearn-svm": svm,
    "sklearn-text": text,
    "xgboost": xgboost_classifier,
    "lightgbm": lightgbm_classifier,
}


def write_model(name: str, path: Path) -> None:
    onnx.save(MODELS[name](np.random.default_rng(2)), path)
