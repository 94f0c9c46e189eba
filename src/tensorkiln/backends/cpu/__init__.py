"""The back end for processors with a few cores, caches and vector registers."""
