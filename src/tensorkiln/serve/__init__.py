"""Serves models over the KServe v2 protocol, as Triton Inference Server does."""
