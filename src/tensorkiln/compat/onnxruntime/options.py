"""Options of a session and of a run. Those that mean nothing here are only remembered."""

from enum import IntEnum
from typing import Any, NoReturn

from tensorkiln.errors import UnsupportedError


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no configuration with the key '{key}'")
        return self._entries[key]


class SessionOptions(_Options):
    """`intra_op_num_threads` and the overrides of free dimensions take effect."""

    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    intra_op_num_threads = 0
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    def __init__(self) -> None:
        super().__init__()
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._entry

    def has_providers(self) -> bool:
        return False

    # To accept these and ignore them would change a model's results.

    def add_initializer(self, name: str, value: Any) -> NoReturn:
        raise UnsupportedError("weights can't be replaced through SessionOptions")

    def add_external_initializers(self, names: Any, values: Any) -> NoReturn:
        raise UnsupportedError("weights can't be replaced through SessionOptions")

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError("ONNX Runtime's libraries of custom operators can't be loaded")


class RunOptions(_Options):
    """Setting `terminate`, from any thread, ends the runs that were given these options."""

    only_execute_path_to_fetches = False
    terminate = False

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._entry
