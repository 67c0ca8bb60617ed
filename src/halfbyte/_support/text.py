"""Text from models, file names and other libraries, made safe to show."""

import logging
import math
import unicodedata

_JOINERS = "\u200c\u200d"  # Persian and Indic words are spelt with these.


def printable(text: str) -> str:
    """Write as escapes whatever could steer a terminal, break a line or reverse its order."""
    return "".join(
        letter
        if letter.isprintable() or letter in _JOINERS or unicodedata.category(letter) == "Zs"
        else letter.encode("unicode_escape").decode()
        for letter in text
    )


def printable_record(record: logging.LogRecord) -> bool:
    """A logging filter that makes each record one printable line."""
    record.msg, record.args = printable(record.getMessage()), None
    record.exc_info = record.exc_text = None
    return True


def decimals(amount: float) -> int:
    """Return how many decimals show an amount: two, or more for an error in small units."""
    return max(2, 1 - math.floor(math.log10(abs(amount)))) if 1e-9 < abs(amount) < 0.1 else 2
