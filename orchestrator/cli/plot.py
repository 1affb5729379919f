def plot() -> None:
    raise NotImplementedError
