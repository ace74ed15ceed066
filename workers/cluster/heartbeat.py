"""Lets a worker show that a long call is making progress."""

beats = 0


def beat() -> None:
    global beats
    beats += 1
