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


def test_freed_buffers_do_not_stay_in_the_process():
    assert int(subprocess.check_output([sys.executable, "-c", BURST])) < 20 << 20
