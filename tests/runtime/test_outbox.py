import asyncio

from candelabra.runtime import outbox as module
from candelabra.runtime.outbox import BURST, Outbox, ReaderPacer
from candelabra.runtime.request import Output
from candelabra.runtime.tracker import JobTracker


def tokens(outputs):
    return [output.token for output in outputs]


def test_a_reader_that_is_behind_takes_bursts_in_order_and_lets_others_run():
    async def run():
        outbox, turns = Outbox(JobTracker()), []
        for token in range(BURST + 1):
            outbox.put(Output(token=token))
        asyncio.get_running_loop().call_soon(turns.append, "other")
        for _ in range(2):
            turns.append(tokens(await outbox.take()))
        return turns

    assert asyncio.run(run()) == ["other", list(range(BURST)), [BURST]]


def test_tokens_that_come_during_a_pause_go_out_together_at_its_end(monkeypatch):
    monkeypatch.setattr(module, "PAUSE_PER_READER", 0.3)
    monkeypatch.setattr(module, "LONGEST_PAUSE", 0.3)

    async def run():
        outbox, pacer = Outbox(JobTracker()), ReaderPacer()

        async def read():
            return [tokens(await outbox.take()) for _ in range(2)]

        reading = asyncio.create_task(read())
        for token in range(4):
            for _ in range(3):  # the reader gets as far as it can
                await asyncio.sleep(0)
            outbox.put(Output(token=token))
            pacer.due[outbox] = None
            pacer.wake_soon()
        return await asyncio.wait_for(reading, 10)  # no later step comes to wake it

    assert asyncio.run(run()) == [[0], [1, 2, 3]]
