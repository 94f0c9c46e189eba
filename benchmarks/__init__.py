"""Checks and races on full-size models. `make test-models` and `make bench` run them."""
