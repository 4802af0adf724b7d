"""Keeps users' text as text in terminals and spreadsheets."""


def printable(text: str, keep: str = "") -> str:
    """The text with each control character spelled out, except those in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def cell(text: str) -> str:
    """The text as a CSV cell that no spreadsheet takes for a formula."""
    try:
        float(text)
    except ValueError:
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
    return text
