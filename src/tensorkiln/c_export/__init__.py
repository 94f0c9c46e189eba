"""Writes a compiled model as a C library that needs no Python. This package is internal."""

from tensorkiln.c_export.library import check_name, write_library

__all__ = ["check_name", "write_library"]
