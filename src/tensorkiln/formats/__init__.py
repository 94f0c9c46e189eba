"""Saved files. docs/reference/files.md describes the format.

`values`, `arrays`, `graphs` and `images` turn objects into plain data and blobs. `binary` and
`text` are the two ways to write those down, and `files` and `cache` put them on disk. Only `graphs`
imports the operators, so starting a saved executable doesn't wait for them.
"""
