"""The script of a worker's process: it makes the calls that it is sent, until one raises."""

import faulthandler
import os
import resource
import sys
import traceback
from multiprocessing.connection import Connection


def serve(parent: Connection) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU process dumps for minutes
    sys.path[:] = parent.recv()  # so that it imports the same twin8
    while True:
        # This shows where a call hangs, and ends it even if the parent is gone.
        faulthandler.dump_traceback_later(parent.recv(), exit=True)
        result = parent.recv()()
        faulthandler.cancel_dump_traceback_later()
        parent.send(result)


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # after a kernel's fault, an orderly end may hang
