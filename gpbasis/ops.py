"""Linear operators, for `op=` in observations and predictions.

They add and subtract, and multiply by numbers, parameters and functions of x. `a @ b` applies b
and then a, and `matrix @ a` mixes a's components.
"""

from gpbasis.operators.algebra import LinearOperator, Operator, stack
from gpbasis.operators.derivatives import Gradient, Identity, Laplacian, partial
from gpbasis.operators.integrals import Integral, weighted_sum

identity = Identity()
"""The function's value, for use in sums with other operators."""
grad = Gradient()
"""The gradient, which adds an axis of length d."""
laplacian = Laplacian()
"""The sum of the second derivatives along each input."""
hessian = grad @ grad
"""The second derivatives, which add the axes `(d, d)`."""
integral = Integral()
"""The integral over a box. Each row of x is its lower corner, and then its upper one."""

__all__ = [
    "LinearOperator",
    "Operator",
    "grad",
    "hessian",
    "identity",
    "integral",
    "laplacian",
    "partial",
    "stack",
    "weighted_sum",
]
