"""A count of work that the heartbeat cannot see: it uses neither processor nor files, as a slow upload."""

count = 0


def made() -> None:
    """Say that this rank is not stalled."""
    global count
    count += 1
