"""The protocol over HTTP, as an ASGI application."""

from tensorkiln.serve.http.app import App

__all__ = ["App"]
