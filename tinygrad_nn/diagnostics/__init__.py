"""`diagnose`: reports why a network does not learn."""

from .api import diagnose
from .report import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
