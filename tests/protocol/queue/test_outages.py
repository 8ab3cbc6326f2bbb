import asyncio

import pytest
import redis
import uvloop

from tailrace.protocol.queue.connection import is_outage
from tailrace.protocol.queue.shards import Shards


def test_a_write_to_a_connection_that_uvloop_has_just_closed_is_an_outage(redis_server):
    async def write_after_a_reset():
        async with Shards(redis_server.url, "main").home.connect_async() as client:
            connection = await client.connection_pool.get_connection()
            connection._writer.transport.abort()
            await asyncio.sleep(0)
            with pytest.raises(redis.ConnectionError):
                await connection.send_command("PING")
            assert await client.ping()

    uvloop.run(write_after_a_reset())


def test_a_script_that_a_new_master_lacks_is_an_outage(redis_server):
    with pytest.raises(redis.RedisError) as caught:
        redis_server.client.evalsha("0" * 40, 0)
    assert is_outage(caught.value)
