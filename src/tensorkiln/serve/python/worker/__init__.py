"""The process that runs a model.py. It imports little besides NumPy, so that it starts quickly."""
