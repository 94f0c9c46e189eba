import json

import psutil
import pytest
from serve.python.hosting import ADD_ONE, PORTS

from tensorkiln.errors import ModelError, UnsupportedError


def test_a_model_is_initialized_and_finalized_in_each_of_its_processes(host):
    model = host.add(
        ADD_ONE
        + """
    def initialize(self, args):
        self.path = os.path.join(pb.get_model_dir(), args["model_instance_name"])
        self.facts = args | {"pid": os.getpid(), "modules": list(sys.modules)}
    def finalize(self):
        with open(self.path, "w") as file:
            json.dump(self.facts, file)
        """,
        PORTS + "instance_group { count: 2 } parameters { key: 'k' value { string_value: 'v' } }",
    )
    assert model.is_ready
    host.remove()
    first, second = (json.loads(host.file(f"model_0_{n}").read_text()) for n in (0, 1))
    assert first["pid"] != second["pid"]
    assert not psutil.pid_exists(first["pid"])
    assert first["model_repository"] == str(host.folder / "model")
    assert (first["model_version"], first["model_instance_kind"]) == ("1", "CPU")
    config = json.loads(first["model_config"])
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1])
    assert (config["instance_group"][0]["kind"], config["default_model_filename"]) == (
        "KIND_CPU",
        "model.py",
    )
    assert config["parameters"]["k"]["string_value"] == "v"
    assert not {"onnx", "llvmlite", "grpc", "google.protobuf", "ml_dtypes"} & {*first["modules"]}


def test_a_model_completes_its_config(host):
    model = host.add(
        ADD_ONE
        + """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_INT64", "dims": np.array([2])})
        config.add_input({"name": "w", "data_type": "TYPE_BOOL", "dims": [1], "optional": True})
        config.add_output({"name": "y", "data_type": "TYPE_INT64", "dims": (2,)})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config
    def initialize(self, args):
        assert json.loads(args["model_config"])["max_batch_size"] == 4
        """,
        'input { name: "x" }',
    )
    assert [(port.name, port.dims, port.optional) for port in model.config.input] == [
        ("x", [2], False),
        ("w", [1], True),
    ]
    assert model.config.HasField("dynamic_batching")
    assert host.send([[1, 2]]).y() == [[2, 3]]


def test_a_model_imports_its_neighbours(host):
    host.file("beside.py").write_text("A = 1")
    host.file("relative.py").write_text("B = 20")
    host.file("../above.py").write_text("C = 300")
    host.add("""
    def execute(self, requests):
        import above, beside
        from .relative import B
        return [answer(beside.A + B + above.C)]
    """)
    assert host.send(0).y() == [321]


def test_a_model_may_have_processes_of_its_own(host):
    host.add("""
    @staticmethod
    def double(x):
        return 2 * x
    def execute(self, requests):
        import multiprocessing
        results = []
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                results += pool.map(TritonPythonModel.double, x_of(requests[0]).tolist())
        return [answer(results)]
    """)
    assert host.send([1, 2]).y() == [2, 4, 2, 4]


@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        ("def execute(:", r"SyntaxError.*\(model.py, line \d+\)"),
        ("import nothing_by_this_name", "No module named 'nothing_by_this_name'"),
        ("pass", "no method named execute"),
        (ADD_ONE + "    def initialize(self, _): {}['key']", r"KeyError: 'key' \(model.py, line"),
        (ADD_ONE + "    def initialize(self, _): os._exit(3)", "exited with status 3"),
        ("def auto_complete_config(config): pass", "must return the config"),
        (
            "def auto_complete_config(config):\n"
            "    config.add_input({'name': 'x', 'data_type': 'TYPE_FP32', 'dims': [1]})",
            "'x' has data_type TYPE_INT64 in the config",
        ),
    ],
)
def test_a_failed_load_says_why_and_leaves_no_process(host, methods, reason):
    before = psutil.Process().children()
    with pytest.raises(ModelError, match=reason):
        host.add(methods)
    assert psutil.Process().children() == before


def test_a_packed_environment_is_refused_by_name(host):
    with pytest.raises(UnsupportedError, match="EXECUTION_ENV_PATH"):
        host.add(ADD_ONE, PORTS + "parameters { key: 'EXECUTION_ENV_PATH' value {} }")


def test_a_model_may_say_that_it_is_not_ready(host):
    model = host.add(
        ADD_ONE
        + """
    def is_ready(self):
        return os.path.exists(os.path.join(pb.get_model_dir(), "warm"))
    """
    )
    assert not model.is_ready
    host.file("warm").touch()
    host.wait_until(lambda: model.is_ready)
