"""The protocol over gRPC."""

from tensorkiln.serve.rpc.service import Service

__all__ = ["Service"]
