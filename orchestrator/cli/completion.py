def completion() -> None:
    raise NotImplementedError
