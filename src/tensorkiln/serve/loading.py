"""Loads every version of one model, or none."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass

from tensorkiln.errors import DeviceError
from tensorkiln.serve.backend import Backend, Host, Source
from tensorkiln.serve.compiled import load_compiled
from tensorkiln.serve.config import ModelConfig
from tensorkiln.serve.ensemble import Ensemble
from tensorkiln.serve.gpus import assign_gpus
from tensorkiln.serve.model import Model
from tensorkiln.serve.repository import Entry
from tensorkiln.serve.statistics import Statistics
from tensorkiln.serve.wiring import version_of

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    entry: Entry
    versions: dict[int, Model]
    latest: Model

    async def close(self) -> None:
        """Each version first finishes its requests."""
        await asyncio.gather(*(model.close() for model in self.versions.values()))
        if self.entry.uploads:
            self.entry.uploads.cleanup()


async def load_entry(entry: Entry, host: Host, others: Mapping[str, Loaded]) -> Loaded:
    """A version that is among the `others` already hands its statistics on."""
    old = others[entry.config.name].versions if entry.config.name in others else {}
    versions: dict[int, Model] = {}
    async with contextlib.AsyncExitStack() as on_failure:
        for version, file in entry.files.items():
            statistics = old[version].statistics if version in old else Statistics()
            source = Source(deepcopy(entry.config), version, entry.folder, file, statistics)
            backend = await _load_backend(source, host, entry.is_downloaded)
            on_failure.push_async_callback(backend.close)
            model = versions[version] = Model(source, backend)
            model.labels = dict(_labels_of_steps(model.config, others)) | model.labels
        on_failure.pop_all()
    return Loaded(entry, versions, versions[max(versions)])


async def _load_backend(source: Source, host: Host, is_downloaded: bool) -> Backend:
    if source.config.platform == "ensemble":
        return Ensemble(source, host)
    if source.config.backend == "python":
        from tensorkiln.serve.python import load_backend

        try:
            await asyncio.to_thread(assign_gpus, source.config)
        except DeviceError as error:  # its own libraries may know of GPUs that we don't
            log.warning("'%s' must find a GPU by itself. %s", source.config.name, error)
        return await load_backend(source, host)
    return await load_compiled(source, host, recompile=is_downloaded)


def _labels_of_steps(
    config: ModelConfig, others: Mapping[str, Loaded]
) -> Iterator[tuple[str, list[str]]]:
    for step in config.ensemble_scheduling.step:
        loaded, version = others[step.model_name], version_of(step)
        labels = (loaded.latest if version is None else loaded.versions[version]).labels
        yield from ((outer, labels[x]) for x, outer in step.output_map.items() if x in labels)
