"""After deployment: an alarm when the data changes."""

from torchsets.monitoring._monitor import Monitor

__all__ = ["Monitor"]
