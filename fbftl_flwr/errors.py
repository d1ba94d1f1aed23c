"""Errors whose message is all that a user needs to see."""


class FbftlError(Exception):
    """Base of every error that the command prints without a traceback."""


class InputError(FbftlError, ValueError):
    """A setting, file or argument that cannot be used."""


class RunError(FbftlError, RuntimeError):
    """A run that started and could not finish."""


def brief(error: object, limit: int = 300) -> str:
    """Squeeze someone else's error into one printable line."""
    text = " ".join(str(error)[: limit * 20].split())
    if isinstance(error, BaseException) and not isinstance(error, FbftlError):
        text = f"{type(error).__name__}: {text}"
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."
