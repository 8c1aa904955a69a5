"""Short ways to write the graphs of these tests."""


def graph(shape, *nodes):
    named = [{"id": f"n{index}", **node} for index, node in enumerate(nodes)]
    return {"format": 1, "input": [shape] if isinstance(shape, int) else list(shape), "nodes": named}


def op(kind, *inputs, **fields):
    return {"op": kind, **({"in": list(inputs)} if inputs else {}), **fields}


def linear(*inputs, channels=64, **fields):
    return op("linear", *inputs, channels=channels, **fields)


def conv(*inputs, channels=64, kernel=3, padding=1, **fields):
    return op("conv", *inputs, channels=channels, kernel=kernel, padding=padding, **fields)


def act(name, *inputs, **fields):
    return op("activation", *inputs, name=name, **fields)


def head(*inputs, **fields):
    return linear(*inputs, channels=1, **fields)


def one_layer(name, inputs=2):
    return graph(inputs, linear(), act(name), head())
