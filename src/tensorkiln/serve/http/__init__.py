"""The protocol over HTTP, as an ASGI application."""

from tensorkiln.serve.http.asgi import App
