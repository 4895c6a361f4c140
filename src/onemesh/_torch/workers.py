"""Hide a DataLoader's worker from a lane, which would divide itself again. torch has no public way."""

from torch.utils.data._utils import worker


def hide_worker() -> None:
    """Make `get_worker_info()` return None in this worker. It reads a global that has no setter."""
    worker._worker_info = None
