"""The inputs of the MXNet and Darknet recordings."""

import numpy as np


def hard_images(shape):
    """Ordinary values; a few small numbers, which give exact zeros and ties; and whole numbers up to 255 in size."""
    ordinary = np.random.RandomState(0).standard_normal(shape)
    tied = np.random.RandomState(1).choice([-2, -1, -0.5, 0, 0, 0.5, 1, 2], shape)
    large = np.random.RandomState(2).randint(-255, 256, shape)
    return [values.astype("f4") for values in (ordinary, tied, large)]
