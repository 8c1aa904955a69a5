"""A space as a function. Each argument whose default is a list, tuple or range is a choice.

gramian search examples/function_space.py:bottleneck --max-parameters 100k
"""

import gramian as gm


def bottleneck(width=(64, 128, 256), waist=(16, 32, 64, 128), blocks=range(1, 5)):
    """Residual blocks that narrow to `waist` and widen again."""
    if waist >= width:
        return None  # not a bottleneck, so not part of the space
    graph = gm.GraphBuilder([64])
    graph.add("linear", channels=width, bias=True)
    for _ in range(blocks):
        skip = graph.add("activation", name="relu")
        graph.add("linear", channels=waist, bias=True)
        graph.add("activation", name="relu")
        graph.add("add", skip, graph.add("linear", channels=width, bias=True))
    graph.add("activation", name="relu")
    graph.add("linear", channels=10, bias=True)
    return graph.to_dict()
