"""The order of strings, which generated code only knows by their handles."""

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.hostcalls.registry import host_function


@host_function
def string_ranks(texts: Array) -> Array:
    """Integers that compare as the strings do."""
    return np.unique(texts.ravel(), return_inverse=True)[1]
