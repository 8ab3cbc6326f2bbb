"""How each family of models writes its reasoning and its calls. Cheap to import."""

from tailrace.worker.text.dialects.dialect import Dialect
from tailrace.worker.text.dialects.table import DIALECTS, VERSION

__all__ = ["DIALECTS", "VERSION", "Dialect"]
