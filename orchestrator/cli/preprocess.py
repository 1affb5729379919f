def preprocess() -> None:
    raise NotImplementedError
