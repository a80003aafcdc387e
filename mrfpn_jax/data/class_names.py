"""When two spellings name one class."""

import unicodedata

# Names up to this long are letters or codes, such as chess's K and k, where case matters.
_CODE_LENGTH = 2
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))


def tidy_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).translate(_INVISIBLE).split())


def class_key(name: str) -> str:
    """Equal for names that differ only in case, spaces or underscores."""
    key = "".join(tidy_name(name).replace("_", " ").split())
    return key.casefold() if len(key) > _CODE_LENGTH else key or name
