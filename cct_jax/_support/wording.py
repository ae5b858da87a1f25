"""Numbers in sentences."""


def counted(count: int, noun: str) -> str:
    """`count` with its noun, which takes an s unless there is one."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
