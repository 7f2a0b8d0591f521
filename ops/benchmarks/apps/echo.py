"""The app that does nothing, so that all its time is overhead."""


def answer(value: object) -> object:
    return value
