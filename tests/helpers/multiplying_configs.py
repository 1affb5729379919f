"""Small configs whose interpolations expand to very large ones."""

SHAPES = {
    "text": lambda reference: reference * 10,
    "list": lambda reference: [reference] * 10,
    "mapping": lambda reference: {f"k{number}": reference for number in range(10)},
}


def multiplying(shape="text", reference="${KEY}", first="x" * 10, levels=10):
    """Each key holds the one before it ten times."""
    config = {"a0": first, "names": {f"a{level}": f"a{level}" for level in range(levels)}}
    for level in range(levels):
        config[f"a{level + 1}"] = SHAPES[shape](reference.replace("KEY", f"a{level}"))
    return config
