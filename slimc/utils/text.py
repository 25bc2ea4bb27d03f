"""Formatting helpers for messages."""

from collections.abc import Sequence


def format_truncated_list(items: Sequence[object], limit: int = 10) -> str:
    """Join the first `limit` items with commas, followed by "and N more" if any are omitted."""
    joined = ", ".join(map(str, items[:limit]))
    return joined if len(items) <= limit else f"{joined} and {len(items) - limit} more"
