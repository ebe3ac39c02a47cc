"""Dollars, counts, sizes and lengths of time (`90`, `90m`, `1h30m`, `2d`), as people read and write them."""

import re

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"([0-9]{1,10}(?:\.[0-9]{1,9})?)"


def parse_duration(text: str) -> float:
    """Seconds. Raises ValueError with the accepted forms."""
    written = text.strip().lower()
    if re.fullmatch(_NUMBER, written):
        return float(written)
    part = rf"{_NUMBER} ?([wdhms]) ?"
    if not re.fullmatch(rf"(?:{part}){{1,5}}", written):
        raise ValueError(f"{text[:40]!r} is not a duration: write seconds, or a form such as 45s, 90m, 1h30m or 2d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, written))


def format_duration(seconds: float) -> str:
    """The two largest units, as in `1h30m`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def parse_bytes(text: str) -> int:
    """As in systemd and Docker, K, M, G and T are powers of 1,024. Raises ValueError with the accepted forms."""
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", text.strip().lower())):
        raise ValueError(f"{text[:40]!r} is not a size: write bytes, or a form such as 500M or 4G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{round(count / 1024**power, 1):g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def dollars(amount: float) -> str:
    """An amount under a dollar gets four decimals, because one step often costs less than a cent."""
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.4f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
