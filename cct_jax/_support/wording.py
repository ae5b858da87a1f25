"""Numbers in sentences."""


def counted(count: int, noun: str) -> str:
    """`count` with its noun, which takes an s unless there is one."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clips_from(clips: int, recordings: int | None) -> str:
    """The recordings are worth a mention where clips share them."""
    shared = (
        f" from {counted(recordings, 'recording')}" if recordings and recordings < clips else ""
    )
    return counted(clips, "clip") + shared
