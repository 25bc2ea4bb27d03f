"""Output suppression for PyTorch's exporters, which print partial graphs before they raise an exception."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Disable logging and warnings, and discard standard error."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)
