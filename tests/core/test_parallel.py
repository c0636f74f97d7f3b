import signal
import subprocess
import sys

import pytest

PARENT_SCRIPT = """
import time
from gapmed_bayes.core.parallel import open_process_pool

def run_task():
    print("working", flush=True)
    time.sleep(40)

with open_process_pool() as pool:
    pool.submit(run_task).result()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM"])
def test_process_pool_workers_exit_when_parent_is_killed(signal_name):
    command = [sys.executable, "-c", PARENT_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as parent:
        assert parent.stdout.readline() == "working\n"
        parent.send_signal(getattr(signal, signal_name))
        # Every worker inherits the parent's stdout, so it closes only when the last worker exits.
        assert parent.communicate(timeout=20)[0] == ""
