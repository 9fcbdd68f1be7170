"""Linear operators, for `op=` in observations and predictions.

They add and subtract, and multiply by numbers, parameters and functions of x. `a @ b` applies b
and then a, and `matrix @ a` mixes a's components.
"""

from gpbasis.operators.algebra import LinearOperator, Operator, stack
from gpbasis.operators.derivatives import Gradient, Identity, Laplacian, partial
from gpbasis.operators.integrals import Integral, weighted_sum

identity = Identity()
grad = Gradient()
laplacian = Laplacian()
hessian = grad @ grad
integral = Integral()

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
