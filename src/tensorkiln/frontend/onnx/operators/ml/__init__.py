"""The domain ai.onnx.ml, in which scikit-learn, XGBoost and LightGBM models are exported.

Where its specification is vague, the meaning is ONNX Runtime's, since exporters test against that.
"""

from tensorkiln.frontend.onnx.operators.ml import features, linear, svm, trees
