"""What lets a sampler move on from one epoch of torch's DataLoader to the next.

A DataLoader never says that an epoch has begun. It only calls `len(sampler)` and `sampler[index]`, and those must
change nothing when anyone else calls them. So a sampler looks at who is calling.
"""

import sys
from types import FrameType
from typing import Any

# A subclass, or a user's own dataset around a sampler, passes the loader's calls on through methods of these names.
_PASSING_ON = ("__len__", "__getitem__")


def caller_in_torch() -> str | None:
    """The name of the function that called `__len__` or `__getitem__`, if it belongs to `torch.utils.data`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    is_torch = frame and frame.f_globals.get("__name__", "").startswith("torch.utils.data.")
    return frame.f_code.co_name if frame and is_torch else None


def is_through_subset() -> bool:
    """Whether torch's Subset has passed the call on. Its user has chosen the batches by number."""
    subset = sys.modules["torch.utils.data"].Subset
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name in (*_PASSING_ON, "__getitems__", "<listcomp>"):
        if isinstance(frame.f_locals.get("self"), subset):
            return True
        frame = frame.f_back
    return False


def is_worker() -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data is not None and torch_data.get_worker_info() is not None


def shared_with_workers(numbers: Any) -> Any:
    """The same integers, in memory that workers share with this process, whether they are forked or spawned."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # A tensor that is made in that mode cannot be changed outside it.
        return torch.as_tensor(numbers, dtype=torch.int64, device="cpu").share_memory_()
