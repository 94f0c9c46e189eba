"""ONNX Runtime's names for errors. Each catches the nearest of ours."""

from tensorkiln.errors import DeviceError, InputError, KilnError, ModelError, UnsupportedError

Fail = RuntimeException = KilnError
InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = ModelError
NotImplemented = UnsupportedError
EPFail = DeviceError
