"""Winograd's 3x3 convolution, F(side, 3): a transform, one matrix product for each point, and a transform back.

An image is cut into tiles of side x side outputs, numbered along [batch, down, across]. Transformed, a tile is
(side + 2)^2 points, and tensors are [points, tiles, channels]. F(2, 3) is also done in integers, where it is exact.
"""
