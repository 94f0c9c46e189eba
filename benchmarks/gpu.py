"""The whole check of a GPU: its results against the CPU's, and its speed beside PyTorch's.

It fails if a result differs. With `--target sim` it needs no GPU, and the times mean nothing.
"""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import median

import numpy as np

import tensorkiln as kiln
from benchmarks import accuracy, suite, zoo
from benchmarks.gpu_operators import MATMUL, operators
from tensorkiln.cli.comparison import difference
from tensorkiln.cli.timing import race
from tensorkiln.compiler import find_target
from tensorkiln.runtime.gpu.discovery import open_device, real_devices, target_for

PARTS = ("onnx", "operators", "models", "speed")
MATMUL_AIM = 0.7  # of PyTorch's speed
SIMULATED_SHRINK = 32
RACED_BATCHES = {"mlp": 4096, "mobilenetv2": 32, "resnet50": 32, "vit": 32}

Errors = Iterator[tuple[str, float, float]]  # a case, its error and its bound


def worst_error(ours: Sequence, theirs: Sequence) -> float:
    return max(difference(a, b).error for a, b in zip(ours, theirs, strict=True))


def errors_in_onnx_tests(target: str, pattern: str) -> Errors:
    """Those that run on the CPU, and give the same results twice."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # some expected values overflow on purpose
        cases = [case for case in collect_testcases(None) if re.search(pattern, case.name)]
    for case in cases:
        names = [value.name for value in case.model.graph.input]
        feeds = dict(zip(names, map(_as_array, case.data_sets[0][0]), strict=False))
        try:
            program = kiln.parse_onnx(case.model)
            run = kiln.compile(program).run
            expected = run(feeds)
        except kiln.KilnError:
            continue
        if worst_error(run(feeds), expected):
            continue
        try:
            error = worst_error(kiln.compile(program, target=target).run(feeds), expected)
        except kiln.UnsupportedError:
            print(f"{case.name} has no GPU lowering")
        else:
            yield case.name, error, max(case.rtol, accuracy.BOUND)


def _as_array(value):
    import onnx

    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def errors_in_operators(target: str, shrink: int) -> Errors:
    """Each takes arrays from the host, and then arrays that are on the device."""
    device = open_device(find_target(target)).properties.name
    for operator in operators(shrink):
        program, (feeds, _) = operator.program(), operator.arrays()
        expected, run = kiln.compile(program).run(feeds), kiln.compile(program, target=target).run
        resident = run({name: kiln.DeviceArray(x, device) for name, x in feeds.items()})
        results = run(feeds), [y.numpy() for y in resident]
        yield operator.name, max(worst_error(x, expected) for x in results), accuracy.BOUND


def errors_in_models(target: str, models: Sequence[str]) -> Errors:
    for model in models:
        path, bound = zoo.path_of(model), accuracy.LOOSER_BOUNDS.get(model, accuracy.BOUND)
        try:
            ours = kiln.compile(path, target=target)
        except kiln.UnsupportedError as error:
            print(f"{model}: {error}")
            continue
        reference = kiln.compile(path)
        for case, feeds in _cases_of(model, reference):
            error = accuracy.worst_error(ours.run(feeds), reference.run(feeds))
            yield f"{model}, {case}", error, bound


def _cases_of(model: str, executable: kiln.Executable) -> Iterable[tuple[str, zoo.Feeds]]:
    if model in suite.MODELS:
        return suite.cases_of(model)
    cases = accuracy.CASES.get(model, accuracy.BATCHES)
    return ((case, zoo.make_feeds(executable, **sizes)) for case, sizes in cases.items())


def count_failures(title: str, errors: Errors, *, show_all: bool = True) -> int:
    print(f"\n{title:56}{'error':>8}{'bound':>8}")
    verdicts = []
    for case, error, bound in errors:
        verdicts.append(not error <= bound)
        if show_all or verdicts[-1]:
            print(f"{case:56}{error:8.1e}{bound:8.0e}{'  FAILED' * verdicts[-1]}", flush=True)
    print(f"{len(verdicts) - sum(verdicts)} of {len(verdicts)} agree with the CPU.")
    return sum(verdicts)


class Race:
    """Both sides read the same tensors on the device, and wait for their work to finish."""

    def __init__(self, target: str, rounds: int) -> None:
        import torch

        self._torch, self._target, self._rounds = torch, target, rounds
        gpu = open_device(find_target(target)).properties
        if gpu.kind != "sim" and not torch.cuda.is_available():
            sys.exit(f"This PyTorch, {torch.__version__}, can't use {gpu.name}.")
        self.device = "cpu" if gpu.kind == "sim" else f"cuda:{gpu.number}"  # for ROCm too
        # Otherwise it would multiply with ten bits of precision.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.set_grad_enabled(False)
        headings = "kiln ms", "torch ms", "TFLOP/s", "speed"
        print(f"\n{'Beside PyTorch ' + torch.__version__:44}", *(f"{x:>9}" for x in headings))

    def tensors(self, arrays) -> list:
        return [self._torch.from_numpy(x).to(self.device) for x in arrays]

    def run(self, name: str, model, feeds: zoo.Feeds, peer: Callable, flops: int = 0) -> float:
        """Our speed, as a share of theirs."""
        tensors = self.tensors(feeds.values())
        given = dict(zip(feeds, tensors, strict=True))
        ours = partial(kiln.compile(model, target=self._target).run, given)

        def theirs() -> None:
            peer(*tensors)
            if self.device != "cpu":
                self._torch.cuda.synchronize(self.device)

        first = ours()[0]
        if not np.array_equal(self._torch.from_dlpack(first).cpu(), first, equal_nan=True):
            sys.exit(f"PyTorch sees other values in the result of {name}.")
        timings = race({"kiln": ours, "torch": theirs}, self._rounds)
        seconds = [median(x.calls) for x in timings.values()]
        share = timings["torch"].ratio_to(timings["kiln"])
        rate = f"{flops / seconds[0] / 1e12:.3g}" if flops else ""
        cells = *(f"{1e3 * x:.4g}" for x in seconds), rate, f"{share:.0%}"
        print(f"{name:44}", *(f"{cell:>9}" for cell in cells), flush=True)
        return share


def print_speeds(target: str, models: Sequence[str], shrink: int, rounds: int) -> None:
    from torch.nn import functional

    contest, matmuls = Race(target, rounds), []
    for operator in operators(shrink):
        feeds, weights = operator.arrays()

        def peer(*inputs, operator=operator, weights=contest.tensors(weights)):  # noqa: B008
            return operator.torch(functional, *inputs, *weights)

        share = contest.run(operator.name, operator.program(), feeds, peer, operator.flops)
        matmuls += [share] * operator.name.startswith(MATMUL)
    for model in (model for model in models if model in RACED_BATCHES):
        from benchmarks import export

        network = export.scorer() if model == "mlp" else export.classifier(model)
        path, batch = zoo.path_of(model), max(RACED_BATCHES[model] // shrink, 1)
        feeds = zoo.make_feeds(kiln.parse_onnx(path), batch=batch)
        contest.run(f"{model}, batch {batch}", path, feeds, network.eval().to(contest.device))
    verdict = "meets" if min(matmuls) >= MATMUL_AIM else "misses"
    print(f"At its worst, matmul has {min(matmuls):.0%} of PyTorch's speed.", end=" ")
    print(f"That {verdict} the aim of {MATMUL_AIM:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--target", help="by default, that of this machine's first GPU")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--tests", default="", metavar="PATTERN", help="which of ONNX's tests")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    models, parts = zoo.chosen_models(parser, options.models or ["core"]), options.only or PARTS
    if not (options.target or real_devices()):
        sys.exit("There is no GPU, and `kiln devices` says why. `--target sim` needs none.")
    try:
        target = find_target(options.target or target_for(real_devices()[0]))
        gpu = open_device(target if target.wave else target.name).properties
    except kiln.KilnError as error:
        sys.exit(str(error))
    print(f"{target.name} on {gpu.name}, {gpu.model}")

    name, shrink, failures = target.name, SIMULATED_SHRINK if gpu.kind == "sim" else 1, 0
    if "onnx" in parts:
        errors = errors_in_onnx_tests(name, options.tests)
        failures += count_failures("ONNX's node tests", errors, show_all=False)
    if "operators" in parts:
        failures += count_failures("Large operators", errors_in_operators(name, shrink))
    if "models" in parts:
        failures += count_failures("Models", errors_in_models(name, models))
    if "speed" in parts:
        print_speeds(name, models, shrink, options.rounds)
    sys.exit(f"{failures} of the cases failed" if failures else None)


if __name__ == "__main__":
    main()
