"""Builds text models from a `config.json` and safetensors files, as `transformers` saves them."""
