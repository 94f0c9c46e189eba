"""InferenceSession."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from tensorkiln.abi import MAX_POOL_THREADS
from tensorkiln.api.hub import local_path
from tensorkiln.compat.onnxruntime import description
from tensorkiln.compat.onnxruntime.description import ModelMetadata, NodeArg
from tensorkiln.compat.onnxruntime.options import RunOptions, SessionOptions
from tensorkiln.compat.onnxruntime.providers import ProviderOptions, Providers, choose_provider
from tensorkiln.compat.onnxruntime.saved_models import SavedModel, is_saved_model
from tensorkiln.compat.onnxruntime.values import IOBinding, OrtValue, unwrapped
from tensorkiln.compat.onnxruntime.variants import Variants
from tensorkiln.errors import InputError, KilnError, ModelError
from tensorkiln.runtime.arguments import unknown_name
from tensorkiln.runtime.cancellation import cancelled_when
from tensorkiln.snapshots import Snapshot

Names = Sequence[str] | None
Feeds = Mapping[str, Any]


class InferenceSession:
    """A model, compiled as the session is made. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        self._choice = choose_provider(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        # ONNX Runtime's sessions have these two, and libraries read them.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None

        snapshot = Snapshot(local_path(source) if isinstance(source, str) else source)
        threads = min(max(options.intra_op_num_threads, 0), MAX_POOL_THREADS) or None
        self._variants_on: Callable[[str | None], Variants | SavedModel]
        if is_saved_model(snapshot):
            saved = SavedModel.load(snapshot, self._model_path, threads)
            model, self._variants_on = description.of_executable(saved.usual), saved.on
        else:
            model = description.of_file(snapshot).overridden_by(options)
            for location in model.external_files:  # a later variant must get these very files
                with suppress(ModelError):  # the importer reports one that is needed
                    snapshot.beside(location)
            self._variants_on = partial(Variants, snapshot, model, threads)
        self._variants = self._variants_on(self._choice.device)

        self._metadata, self._overridable = model.metadata, model.overridable
        self._inputs, self._outputs = model.inputs, model.outputs
        self._output_names = dict.fromkeys(output.name for output in self._outputs)

    def run(
        self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs with these names, or else all of them."""
        return self._run(output_names, input_feed, run_options, None)

    def _run(
        self, names: Names, feeds: Feeds, options: RunOptions | None, out: Feeds | None
    ) -> list[Any]:
        if options is not None and options.terminate:
            raise KilnError("The run was not started, since its options say to terminate.")
        for name in names or ():
            if name not in self._output_names:
                raise InputError(unknown_name("output", name, list(self._output_names)))
        if not hasattr(feeds, "items"):
            raise InputError(f"input_feed must be a dict, not a {type(feeds).__name__}.")
        given = {name: unwrapped(x) for name, x in feeds.items()}
        with cancelled_when(lambda: bool(options.terminate)) if options else nullcontext():
            results = self._variants.run(given, out)
        return [results[name] for name in names or self._output_names]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`. On success, `error` is ""."""

        def work(feeds: Feeds) -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        bound = iobinding._outputs
        if not bound:
            raise InputError("At least one output must be bound.")
        out = {name: buffer for name, buffer in bound.items() if buffer is not None}
        iobinding._results = self._run(list(bound), iobinding._inputs, run_options, out)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._completed_outputs)

    @cached_property
    def _completed_outputs(self) -> list[NodeArg]:
        if not self._variants.usual:
            return list(self._outputs)
        inferred = {spec.name: spec for spec in self._variants.usual.outputs}
        names = {size for each in self._inputs for size in each.shape}
        return [description.completed(x, inferred[x.name], names) for x in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._choice.options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._choice.options()

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        choice = choose_provider(providers, provider_options)
        if choice.device != self._choice.device:
            self._variants = self._variants_on(choice.device)
        self._choice = choice

    def enable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    def end_profiling(self) -> str:
        """No profile is written, so it has no name. `kiln bench --profile` makes one."""
        return ""
