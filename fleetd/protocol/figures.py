"""Dollars and counts, as people read them."""


def dollars(amount: float) -> str:
    """An amount under a dollar gets four decimals, because one step often costs less than a cent."""
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.4f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
