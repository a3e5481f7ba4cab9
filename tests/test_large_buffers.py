"""The memory of a burst of large requests goes back to the system."""

import subprocess
import sys

BURST = """
import psutil
from candelabra import system

system.return_large_buffers()
before = psutil.Process().memory_info().rss
for _ in range(2):  # the first teaches glibc to keep buffers of this size
    bodies = [bytearray(b"a") * (10 << 20) for _ in range(10)]
    del bodies[:-1]
print(psutil.Process().memory_info().rss - before)
"""

WORKERS = """
import threading
import psutil
from candelabra import system

def work():
    rows = [bytearray(b"a") * (2 << 20) for _ in range(3)]
    together.wait()  # or one thread would take over another's heap

system.return_large_buffers()
before = psutil.Process().memory_info().rss
together = threading.Barrier(6)
threads = [threading.Thread(target=work) for _ in range(6)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
system.return_free_heap()
print(psutil.Process().memory_info().rss - before)
"""


def test_freed_buffers_do_not_stay_in_the_process():
    assert int(subprocess.check_output([sys.executable, "-c", BURST])) < 20 << 20


def test_no_thread_keeps_the_buffers_that_it_freed():
    assert int(subprocess.check_output([sys.executable, "-c", WORKERS])) < 6 << 20
