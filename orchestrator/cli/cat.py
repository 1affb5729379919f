def cat() -> None:
    raise NotImplementedError
