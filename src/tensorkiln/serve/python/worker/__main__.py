"""Is given the instance's name, for `ps` to show, and the descriptors that the server passed."""

import faulthandler
import io
import os
import signal
import sys

from tensorkiln.serve.python.system import die_with
from tensorkiln.serve.python.worker.lifecycle import Worker
from tensorkiln.serve.python.worker.link import Link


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
