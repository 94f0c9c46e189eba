"""The GPUs that a config's instance groups ask for."""

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.devices import devices
from tensorkiln.runtime.gpu.discovery import open_device, target_for
from tensorkiln.serve.config import ModelConfig


def assign_gpus(config: ModelConfig) -> list[str]:
    """The GPU of each instance that wants one, as in "cuda:0".

    As in Triton, a group has `count` instances on each of its `gpus`, and by default gets them all.
    """
    groups = [group for group in config.instance_group if group.kind == group.KIND_GPU]
    if not groups:
        return []
    found = [device.name for device in devices() if device.kind != "cpu"]
    if not found:
        raise DeviceError(
            "instance_group asks for KIND_GPU, but there is no GPU.\n"
            "  `kiln devices` says what is missing. For the CPU, write KIND_CPU."
        )
    names = []
    for group in groups:
        group.gpus[:] = list(group.gpus) or range(len(found))
        for number in group.gpus:
            if number not in range(len(found)):
                raise DeviceError(
                    f"instance_group asks for GPU {number}, but there is only {', '.join(found)}."
                )
            names += [found[number]] * group.count
    return names


def common_target(gpus: list[str]) -> str:
    """Replicas share their code."""
    target, *others = sorted({target_for(open_device(name)) for name in gpus})
    if others:
        raise DeviceError(
            f"One model can't run on both {target} and {others[0]}.\n"
            "  In instance_group, list `gpus` of one architecture."
        )
    return target
