"""A model's life in its worker: imported, completed, initialized, executed and finalized."""

import importlib.util
import sys
import threading
import time
import traceback
from pathlib import Path
from types import CoroutineType, ModuleType
from typing import Any

from tensorkiln.serve.python.messages import Answer, Ask, Execute
from tensorkiln.serve.python.worker.config import ModelConfig
from tensorkiln.serve.python.worker.errors import TritonModelException, summary
from tensorkiln.serve.python.worker.execution import Executor
from tensorkiln.serve.python.worker.link import Link
from tensorkiln.serve.python.worker.server import Logger

READINESS_INTERVAL = 0.5  # seconds between calls of a model's `is_ready`


class Worker:
    """The server asks for the steps by their methods' names."""

    def __init__(self, link: Link) -> None:
        self._link, self._is_finalized = link, False

    def serve(self) -> None:
        while not self._is_finalized:
            self._take_work()  # a function of its own, so that no input outlives it

    def _take_work(self) -> None:
        for message, block in self._link.work():
            if type(message) is Execute:
                self._executor.run(message.jobs, block)
            else:
                self._link.send(self._answer(message))

    def _answer(self, ask: Ask) -> Answer:
        try:
            return Answer(ask.number, getattr(self, ask.method)(*ask.arguments))
        except BaseException as error:
            Logger.log_error("".join(traceback.format_exception(error)).rstrip())
            return Answer(ask.number, error=summary(error))

    def import_model(self, path: str, log_level: int) -> None:
        """As in Triton, it is "1.model", and can import from its folder and from the one above."""
        file = Path(path)
        self._link.model_file, self._link.log_level = file, log_level
        sys.path.insert(0, str(Path(__file__).with_name("importable")))
        sys.path += [str(file.parent), str(file.parent.parent)]
        # A version's folder is named by a number, which no module has. A lone file's may be "json".
        name = file.parent.name if file.parent.name.isdigit() else "1"
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(file.parent)]
        spec = importlib.util.spec_from_file_location(f"{name}.{file.stem}", file)
        if spec is None:
            raise TritonModelException(f"The name of a Python model must end in .py: {file.name}")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # From the source: cached bytecode would hide an edit made within the same second.
        exec(compile(file.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, "TritonPythonModel"):
            raise TritonModelException(f"{file.name} has no class named TritonPythonModel.")
        self._class = module.TritonPythonModel

    def complete_config(self, given: str) -> str | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        config = self._class.auto_complete_config(ModelConfig(given))
        if not isinstance(config, ModelConfig):
            raise TritonModelException("auto_complete_config must return the config it was given.")
        return str(config)

    def initialize(self, arguments: dict[str, str], is_decoupled: bool) -> None:
        model = self._model = self._class()
        if not hasattr(model, "execute"):
            raise TritonModelException("TritonPythonModel has no method named execute.")
        self._executor = Executor(self._link, lambda batch: model.execute(batch), is_decoupled)
        if hasattr(model, "initialize"):
            self._completed(model.initialize(arguments))
        if callable(getattr(model, "is_ready", None)):
            self._link.tell("set_willing", is_willing := self._is_willing())
            threading.Thread(target=self._watch, args=[is_willing], daemon=True).start()

    def finalize(self) -> None:
        self._is_finalized = True
        if hasattr(self._model, "finalize"):
            self._completed(self._model.finalize())

    def _completed(self, result: Any) -> Any:
        return self._executor.wait_for(result) if type(result) is CoroutineType else result

    def _is_willing(self) -> bool:
        try:
            result = self._model.is_ready()
            if type(result) is CoroutineType:
                import asyncio

                result = asyncio.run(result)
            return bool(result)
        except Exception as error:
            Logger.log_verbose(f"is_ready failed: {summary(error)}")
            return False

    def _watch(self, was_willing: bool) -> None:
        while True:
            time.sleep(READINESS_INTERVAL)
            if self._is_finalized:
                return
            if (is_willing := self._is_willing()) != was_willing:
                self._link.tell("set_willing", was_willing := is_willing)
