"""Each job in each library: a function that sets the job up and returns the call to time.

`evidence` gives the log evidence and its sorted gradient in the logarithms of lengthscales and
standard deviations, and `fitc` and `vfe` add the gradient in the pseudo-inputs. `predict`
gives the latent mean and variance. `fit` gives the log evidence. A job with a random
result gives its shape.
"""

from collections.abc import Callable

Call = Callable[[], tuple]
