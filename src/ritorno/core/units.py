"""Sizes as messages give them."""


def readable_bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:,.0f} bytes"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"
