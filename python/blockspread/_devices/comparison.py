"""`==` and `!=` of tensors: by element, and also usable as one answer.

NumPy's own result has no truth value, which would break `tensor in a_list` and `a_list.remove`.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class _Comparison(np.ndarray[Any, Any]):
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Whatever is computed from a comparison is a plain array or scalar."""
        return np.asarray(array)[()]


class _Equal(_Comparison):
    def __bool__(self) -> bool:
        return bool(self.all())


class _Unequal(_Comparison):
    def __bool__(self) -> bool:
        return bool(self.any())


def equal(left: NDArray[Any], right: ArrayLike) -> Any:
    """Compares by element. The result is true if all the elements are equal."""
    return np.asarray(left == right).view(_Equal)[()]


def unequal(left: NDArray[Any], right: ArrayLike) -> Any:
    """Compares by element. The result is true if any element differs."""
    return np.asarray(left != right).view(_Unequal)[()]
