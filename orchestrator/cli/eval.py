def eval_() -> None:
    raise NotImplementedError
