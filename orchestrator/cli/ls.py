def ls() -> None:
    raise NotImplementedError
