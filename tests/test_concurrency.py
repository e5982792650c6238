import asyncio
import threading

import anyio

from gravity.concurrency import run_blocking, run_in_background, run_shielded, start_detached_task


async def get_loop():
    return asyncio.get_running_loop()


async def test_async_and_blocking_callers_share_one_background_loop():
    loop = await run_in_background(get_loop)
    assert run_blocking(get_loop) is loop
    assert await anyio.to_thread.run_sync(run_blocking, get_loop) is loop


async def test_a_cancelled_caller_waits_for_the_background_clean_up():
    started = threading.Event()
    cleaned_up = threading.Event()

    async def block_forever():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cleaned_up.set()

    async with anyio.create_task_group() as group:
        group.start_soon(run_in_background, block_forever)
        await anyio.to_thread.run_sync(started.wait)
        group.cancel_scope.cancel()
    assert cleaned_up.is_set()


async def test_shielded_and_detached_work_outlasts_a_cancel_scope():
    finished = {"shielded": anyio.Event(), "detached": anyio.Event()}

    async def finish(name):
        await anyio.lowlevel.checkpoint()
        finished[name].set()

    with anyio.CancelScope() as scope:
        scope.cancel()
        task = start_detached_task(lambda: finish("detached"))
        await run_shielded(lambda: finish("shielded"))
    await finished["detached"].wait()
    assert finished["shielded"].is_set()
    del task


def test_run_blocking_works_in_a_callback_of_a_running_loop():
    loops = []
    with asyncio.Runner() as runner:
        runner.get_loop().call_soon(lambda: loops.append(run_blocking(get_loop)))
        assert [runner.run(run_in_background(get_loop))] == loops
