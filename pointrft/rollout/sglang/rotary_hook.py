"""A forward hook that SGLang's scheduler installs on the vision tower's rotary embedding."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def create_hook(_config: dict[str, Any]) -> Callable[..., Tensor]:
    return wrap_angles


def wrap_angles(_module: nn.Module, _inputs: Any, angles: Tensor) -> Tensor:
    """Reduces fp32 angles to [−π, π), which keeps their sines and cosines.

    SGLang casts the angles to the compute dtype. In bf16 that moves an angle above 64 rad by up to 0.25 rad
    and one above 128 rad by 0.5, but a reduced angle by at most 0.008.
    """
    return (angles + math.pi).remainder(math.tau) - math.pi
