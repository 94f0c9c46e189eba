"""Is given the instance's name, for `ps` to show, and the descriptors that the server passed."""

import faulthandler
import fcntl
import io
import os
import signal
import sys

from tensorkiln.serve.python.worker.lifecycle import Worker
from tensorkiln.serve.python.worker.link import Link


def die_with(lifeline: int) -> None:
    """Have the kernel kill this process group when the other end of an idle pipe closes.

    That needs no Python to run, so it ends a worker that is stuck in native code, and its children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    descriptors = [int(argument) for argument in sys.argv[2:]]
    work, notices, lifeline, outgoing, theirs, own = descriptors
    del sys.argv[1:]  # a model may parse them
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    die_with(lifeline)
    # systemd sends this to every process of a service, and the server needs its workers to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.stderr:
        faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    Worker(Link(work, notices, outgoing, theirs, own)).serve()


if __name__ == "__main__":
    main()
