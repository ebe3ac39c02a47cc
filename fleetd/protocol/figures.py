"""Dollars and counts, as people read them."""


def dollars(amount: float) -> str:
    """Under a dollar, cents would hide most of a step's price."""
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.4f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
