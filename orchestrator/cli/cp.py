def cp() -> None:
    raise NotImplementedError
