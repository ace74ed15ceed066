"""Stands in for the part of `verl.utils.ray_utils` that rewards use."""

import asyncio


def get_event_loop() -> asyncio.AbstractEventLoop:
    """This thread's event loop, which is made if it has none."""
    try:
        return asyncio.get_event_loop()
    except RuntimeError:
        asyncio.set_event_loop(asyncio.new_event_loop())
        return asyncio.get_event_loop()
