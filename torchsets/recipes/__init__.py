"""What the scripts in `recipes/` have in common, so that each runs when it is copied alone."""

from torchsets.recipes._launch import device, extras, is_first, launch
from torchsets.recipes._runs import Run
from torchsets.recipes._splits import Data, Splits
from torchsets.recipes._table import figures, table

__all__ = ["Data", "Run", "Splits", "device", "extras", "figures", "is_first", "launch", "table"]
