"""Loads object code into this process."""

import llvmlite.binding as llvm

from tensorkiln.errors import DeviceError


class Library:
    """Loaded code. It is unloaded when this object goes, so callers must keep it."""

    def __init__(self, code: bytes, exports: list[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # A linker of its own: a shared one would remember every library that it ever loaded.
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        try:
            self._tracker = builder.link(self._linker, "kiln")
        except RuntimeError as error:
            raise DeviceError(f"compiled code can't be loaded here: {error}") from None

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def __del__(self) -> None:
        """The code must be unloaded before its linker is."""
        for handle in ("_tracker", "_linker"):
            if hasattr(self, handle):
                getattr(self, handle).close()
