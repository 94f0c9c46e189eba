"""Serves Triton's Python models, with each instance in a process of its own.

    python_backend -> process  <- channel, over two shared pools ->  worker/ -> model.py

`python_backend` queues and batches requests, and keeps each instance's worker alive. `process`
starts a worker, carries its messages, and does what its model asks of the server.
"""
