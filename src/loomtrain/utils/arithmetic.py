"""Integer arithmetic for sizes and shards."""


def split_range(total: int, index: int, parts: int) -> range:
    """One of `parts` consecutive ranges that cover range(total) and differ in length by one at most."""
    return range(total * index // parts, total * (index + 1) // parts)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
