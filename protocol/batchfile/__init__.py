"""Batch files as people save them, and single lines of batch input and output."""

from tailrace.protocol.batchfile.lines import InputLine, custom_id, error_line
from tailrace.protocol.batchfile.reader import BatchFileReader

__all__ = ["BatchFileReader", "InputLine", "custom_id", "error_line"]
