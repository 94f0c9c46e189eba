"""Runs requests asynchronously, in batches, on replicas.

`queue` holds the requests, and `backlog` decides which go together. `scheduler` gives each replica
a thread, and sees that every future is resolved. None of them knows what a request is for, so they
serve any kind of model. `admission`, `batching` and `replicas` are the part for compiled ones.
"""
