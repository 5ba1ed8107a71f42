"""A script that runs a private daemon of NVIDIA's Multi-Process Service until its standard input closes.

The system closes that pipe however the parent ends, even by SIGKILL, so no daemon outlives its sweep.
It prints one line: the daemon's environment variables as JSON, or nothing if the daemon did not start.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile

CONTROL_PROGRAM = "nvidia-cuda-mps-control"


def run_daemon() -> None:
    """Start the daemon in a temporary directory, and stop it when standard input closes."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # the workers still need the daemon to write their checkpoints
        signal.signal(number, lambda *_: None)
    with tempfile.TemporaryDirectory(prefix="grouplearn-mps-", ignore_cleanup_errors=True) as directory:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
        os.environ.update(variables)
        subprocess.run([CONTROL_PROGRAM, "-d"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        try:
            print(json.dumps(variables), flush=True)
            sys.stdin.read()
        finally:  # the daemon quits once its clients have exited
            subprocess.run([CONTROL_PROGRAM], input=b"quit\n", stdout=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    run_daemon()
