"""What PyTorch leaves undefined, and the sweep therefore cannot compare."""

import re

UNINITIALISED = r"^(new_)?empty|^resize_"
_ANY_OF_A_TIE = ("topk", "sort", "argsort")

# An operator's name, and the kinds of hard value that have no one right answer in it.
_UNDEFINED = {
    # C++ does not say what a float becomes in an integer type that cannot hold it.
    r"byte|char|short|int|long": "large|huge|infinite|nan",
    # These are counts and sizes, which no memory could hold.
    r"bincount|repeat_interleave|nn.functional.one_hot|special.*polynomial.*": r"past 2|huge|infinite",
    # PyTorch's own kernels crash on lengths that do not fit the data, and LAPACK's on numbers that are not finite.
    r"_segment_reduce.*": r".* in ([1-9]|all)",
    r"linalg.eig.*": "infinite|nan",
    # Products overflow, and which infinities then meet depends on their order.
    r"linalg.(matrix_power|multi_dot)": "huge|infinite",
    # Of several NaNs, the kernel gives the index of the last, and PyTorch's own decomposition that of the first.
    r"nn.functional.adaptive_max_pool.*": "nan",
    # These tables must be sorted.
    r"bucketize": r".* in (1|all)",
    # The power overflows.
    r"pow": r"past 2.* in (1|all)",
    r"__rpow__": r"past 2.* in (0|all)",
    # A running mean that has met an infinity becomes NaN at the next element, if there is one.
    r"(var|std)_mean.*": "infinite",
    # PyTorch's own kernel gives infinity for infinity, and oneDNN's, which it uses for some sizes, gives NaN.
    r"nn.functional.gelu": "infinite",
    # Whether an infinity meets a zero on its way through a sum of products depends on the order of the work.
    r"nn.functional.(scaled_dot_product|multi_head)_attention.*": r"(infinite|nan|hidden row) in [0-2a]",
    r".*(conv|(batch|group|layer|instance|rms|response)_norm|interpolate|upsample|grid_sample|fft|stft|backward).*|"
    r"cdist|cov|corrcoef|einsum|nn.functional.bilinear|linalg.(det|matrix_power|multi_dot)": "infinite|nan|hidden row",
}


def has_meaning(sample, kind):
    operator = sample.op.full_name
    if operator == "unique" and kind.startswith("nan"):  # along an axis it sorts with `<`, which cannot order NaN
        return "'dim': None" in str(sample)
    if "'include_last_offset': True" in str(sample) and re.match(r".* in (2|all)", kind):
        return False  # the last offset must be the number of ids
    return not any(re.fullmatch(names, operator) and re.match(kinds, kind) for names, kinds in _UNDEFINED.items())


def orders_ties_freely(sample):
    """Whether an index that it gives may be that of any of several equal values."""
    return sample.op.name in _ANY_OF_A_TIE and "'stable': True" not in str(sample)
