"""tensorkiln compiles ONNX models to native code."""
