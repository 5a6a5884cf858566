import subprocess
import sys

# In a process of its own, because it changes the collector's settings.
SCENARIO = """
import asyncio, time, weakref
from pqslice.controller.runtime import garbage_collection as collection

collection.CHECK_INTERVAL = collection.RECHECK_SECONDS = 0.05

class Cycle:
    def __init__(self):
        self.itself = self

def make_garbage(count):
    first = weakref.ref(Cycle())
    for _ in range(count):
        Cycle()
    return first

async def main():
    task = asyncio.create_task(collection.collect_when_idle())
    await asyncio.sleep(0)
    garbage = make_garbage(2 * collection.THRESHOLD_WHEN_IDLE)
    assert garbage(), "it was collected in the middle of the work"
    while garbage():
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.01)
    assert not make_garbage(collection.THRESHOLD_WHEN_BUSY + 1)(), "a busy process never collects"

asyncio.run(main())
"""


def test_garbage_is_collected_when_the_process_is_idle_or_when_there_is_too_much():
    subprocess.run([sys.executable, "-c", SCENARIO], check=True, timeout=60)
