def sync() -> None:
    raise NotImplementedError
