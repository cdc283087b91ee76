"""Point-RFT: teach a vision-language model to point at the image while it reasons."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pointrft.evaluate.ask import ask

__all__ = ["ask"]


def __getattr__(name: str) -> object:
    """Importing the package must not import torch."""
    if name != "ask":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pointrft.evaluate.ask import ask

    return ask
