"""Linear models and support vector machines, and whole pipelines as skl2onnx writes them."""

import numpy as np
import pytest
from frontend.comparing import assert_agrees, call
from frontend.models import random
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
X = random(60, 4)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
TWO, FOUR = (SIGNAL > 0) * 5 + 2, np.array(list("abcd"))[np.digitize(SIGNAL, [-1, 0, 1])]


@pytest.mark.parametrize("post_transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 3])
def test_linear_models(post_transform, scores):
    x = np.float32([[0.9, 0.1], [0.5, 0], [0.1, 0.7]])
    weights = {"coefficients": [0.3, 0.9, 0.0, 0.4, 0.8, 0.2][: 2 * scores]}
    weights |= {"intercepts": [0.0] * scores, "post_transform": post_transform}
    assert_agrees(*call("ai.onnx.ml.LinearRegressor", x, targets=scores, **weights))
    if (scores, post_transform) != (1, "PROBIT"):  # ONNX Runtime leaves a column of that unwritten
        labels = {"classlabels_ints": [5, 7, 3][: max(scores, 2)]}
        assert_agrees(*call("ai.onnx.ml.LinearClassifier", x, outputs=2, **labels, **weights))


ESTIMATORS = {
    "logistic": (linear_model.LogisticRegression(), FOUR),
    "ridge": (linear_model.Ridge(), SIGNAL),
    "logistic of two": (linear_model.LogisticRegression(), TWO),
    "rbf": (svm.SVC(), FOUR),
    "polynomial": (svm.SVC(kernel="poly", coef0=1), TWO),
    "sigmoid": (svm.NuSVC(kernel="sigmoid"), TWO),
    "two probabilities": (svm.SVC(kernel="linear", probability=True, random_state=0), TWO),
    "four probabilities": (svm.SVC(probability=True, random_state=0), FOUR),
    "svr": (svm.SVR(), SIGNAL),
    "one class": (svm.OneClassSVM(), None),
    "forest of two": (ensemble.RandomForestClassifier(9, random_state=0), TWO),
    "forest of four": (ensemble.ExtraTreesClassifier(8, random_state=0), FOUR),
    "boosting of two": (ensemble.GradientBoostingClassifier(n_estimators=5), TWO),
    "boosting of four": (ensemble.GradientBoostingClassifier(n_estimators=5), FOUR),
    "boosted regression": (ensemble.GradientBoostingRegressor(n_estimators=5), SIGNAL),
    "isolation": (ensemble.IsolationForest(n_estimators=2, random_state=0), None),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_fitted_pipeline(name):
    estimator, y = ESTIMATORS[name]
    pipeline = make_pipeline(StandardScaler(), estimator).fit(X, y)
    options = {type(estimator): {"zipmap": False}} if hasattr(estimator, "classes_") else None
    model = to_onnx(pipeline, X[:1], options=options, target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agrees(model, {"X": random(37, 4, seed=1)}, native=name == "four probabilities")


def test_a_pipeline_for_text():
    texts = np.array(["A red fox", "the red, red hen", "Foxes eat hens", "a hen", ""], object)
    words = TfidfVectorizer(ngram_range=(1, 2), stop_words=["the"])
    pipeline = make_pipeline(words, linear_model.LogisticRegression()).fit(texts, [0, 1, 0, 1, 1])
    options = {TfidfVectorizer: {"locale": "C"}, type(pipeline[-1]): {"zipmap": False}}
    assert_agrees(to_onnx(pipeline, texts[:1], options=options), {"X": texts}, native=True)
