"""Calls that overlap are let through together, and nothing else is held up."""

import asyncio

from tenserve.grpc.bursts import Bursts


async def arrived():
    return b"message"


def test_a_lone_call_does_not_give_up_its_turn():
    call = Bursts().join(arrived())
    try:
        call.send(None)
    except StopIteration as result:
        assert result.value == b"message"
    else:
        raise AssertionError("the call waited")


def test_a_call_waits_for_its_follower_but_not_for_ever():
    async def scenario():
        bursts, loop = Bursts(), asyncio.get_running_loop()
        messages = loop.create_future(), loop.create_future()
        first, stalled = (asyncio.create_task(bursts.join(message)) for message in messages)
        await asyncio.sleep(0)
        messages[0].set_result(b"first")
        await asyncio.sleep(0)
        assert not first.done()
        assert await first == b"first"
        assert not stalled.done()

    asyncio.run(scenario())
