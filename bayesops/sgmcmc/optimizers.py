"""Laplacian-smoothed gradient descent for `pm.fit`."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.variational.updates import get_or_compute_grads
from pytensor.graph import Variable

from bayesops._errors import InputError
from bayesops.ops import laplacian_smooth
from bayesops.sgmcmc.options import check_number

Updates = dict[Variable, Variable]


def laplacian_sgd(
    learning_rate: float | Variable,
    sigma: float,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
) -> Callable[[Variable | list[Variable], Sequence[Variable]], Updates]:
    """Laplacian smoothing gradient descent (Osher et al.), as an `obj_optimizer` for `pm.fit`.

    Each gradient, weight decay included, is multiplied by `(I - sigma L)^-1`, where L is the
    periodic Laplacian over the parameter's axes. That damps noise and moves no optimum. The
    rest follows `torch.optim.SGD`, which is what `sigma=0` gives.

    Parameters
    ----------
    learning_rate
        A number, or a PyTensor scalar for a rate that changes.
    sigma
        The strength of the smoothing.
    momentum, dampening
        The velocity is `momentum * velocity + (1 - dampening) * gradient`; it starts as the
        first gradient.
    weight_decay
        Adds `weight_decay * parameter` to the gradient.
    nesterov
        Step along `gradient + momentum * velocity`. Needs momentum, and no dampening.

    Returns
    -------
    A function from a loss (or its gradients) and shared parameters to their updates.

    References
    ----------
    Osher et al. (2022). Laplacian smoothing gradient descent.

    Examples
    --------
    >>> import numpy as np, pytensor, bayesops as bo
    >>> x = pytensor.shared(np.array([4.0, 0.0, 0.0, 0.0]))
    >>> updates = bo.laplacian_sgd(1.0, sigma=0.5)((x**2).sum() / 2, [x])
    >>> updates[x].eval(mode="FAST_COMPILE").round(2)
    array([ 1.67, -0.67, -0.33, -0.67])
    """
    if not isinstance(learning_rate, Variable):
        check_number("learning_rate", learning_rate)
    for name, value in dict(
        sigma=sigma, momentum=momentum, dampening=dampening, weight_decay=weight_decay
    ).items():
        check_number(name, value, zero_allowed=True)
    if momentum >= 1 or dampening > 1:
        raise InputError(
            f"momentum must be below 1 and dampening at most 1, not {momentum} and {dampening}."
        )
    if nesterov and (not momentum or dampening):
        raise InputError("nesterov needs a momentum above zero, and no dampening.")

    def optimizer(loss_or_grads: Variable | list[Variable], params: Sequence[Variable]) -> Updates:
        updates = {}
        for param, gradient in zip(
            params, get_or_compute_grads(loss_or_grads, params), strict=True
        ):
            if weight_decay:
                gradient = gradient + weight_decay * param
            if sigma and param.ndim:
                gradient = laplacian_smooth(gradient, float(sigma), axes=tuple(range(param.ndim)))
            if momentum:
                velocity = pytensor.shared(np.zeros_like(param.get_value()), shape=param.type.shape)
                started = pytensor.shared(np.array(False))
                moved = pt.where(
                    started, momentum * velocity + (1 - dampening) * gradient, gradient
                )
                updates[velocity] = moved.astype(param.dtype)
                updates[started] = pt.constant(True, dtype="bool")
                gradient = gradient + momentum * moved if nesterov else moved
            updates[param] = (param - learning_rate * gradient).astype(param.dtype)
        return updates

    return optimizer
