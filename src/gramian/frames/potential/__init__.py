"""E, the sum of the squared inner products of distinct unit columns, and its gradient, without the matrix.

A block of B^T B at a pair of positions is a combination of products of filter taps. Positions fall into a few
classes with the same combination (`classes`), so a block is a short stack of channel matrices (`products`,
`blocks`). Blocks of one shape are stacked in turn (`plan`), and `engine` then needs only a few array operations
for each shape in the network, in NumPy or in PyTorch. Their cost does not depend on the image's size.
"""
