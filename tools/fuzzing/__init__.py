"""Seeded random ONNX models, with ONNX Runtime's results and a tolerance for each."""
