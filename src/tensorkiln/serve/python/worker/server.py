"""The server's log and its model repository, as a model sees them."""

import logging
from collections.abc import Mapping
from enum import IntEnum

from tensorkiln.serve.python.worker.errors import TritonModelException, as_text
from tensorkiln.serve.python.worker.link import current


class Logger:
    class LogLevel(IntEnum):
        VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: object, level: int = logging.INFO) -> None:
        try:
            link = current()
        except TritonModelException:  # this is a process that the model started
            logging.getLogger(__name__).log(level, "%s", as_text(message))
        else:
            if level >= link.log_level:
                link.tell("log", int(level), as_text(message))

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.ERROR)


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(current().model_file.parent)


def load_model(
    model_name: str | bytes, config: str = "", files: Mapping[str, bytes] | None = None
) -> None:
    contents = {as_text(path): bytes(data) for path, data in files.items()} if files else None
    current().ask("load", as_text(model_name), as_text(config) if config else None, contents)


def unload_model(model_name: str | bytes, unload_dependents: bool = False) -> None:
    current().ask("unload", as_text(model_name), bool(unload_dependents))


def is_model_ready(model_name: str | bytes, model_version: str = "") -> bool:
    version = int(model_version) if model_version else None
    return bool(current().ask("is_ready", as_text(model_name), version))
