"""Choose how to sample a posterior, within a budget.

`recipes.set_up` runs the stages, and each has a file:

1. `variational`: mean-field variational fits from two starts. Do they find one centre, or several?
2. With one centre, `centring` chooses coordinates for a hierarchy's effects. Then `centred`: a
   Laplace approximation (`laplace`, and `blocks` for a hierarchy), control variates, and pilot
   chains if the posterior is not near Gaussian.
3. With several, `adaptive`: momentum, and a diagonal and an anchor that follow each chain.
4. Either way, `calibration` measures curvature and gradient noise, and `planning` turns them into a
   batch size, friction, step and thinning.
5. `exact` tunes NUTS, where batches save nothing or have given wrong draws.
"""
