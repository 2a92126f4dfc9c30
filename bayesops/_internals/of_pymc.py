"""The parts of PyMC's combined kernels and of its models, and its rewrites of a log-density."""

from pymc import Model
from pymc.gp.cov import BaseCovariance, Combination, Kron
from pymc.logprob.rewriting import early_measurable_ir_rewrites_db
from pytensor.graph.rewriting.basic import NodeRewriter
from pytensor.tensor import TensorLike


def parts_of(kernel: Combination | Kron) -> list[BaseCovariance | TensorLike]:
    return list(kernel._factor_list)


def without_initial_values(model: Model) -> Model:
    """A view of the model for `fgraph_from_model`, which refuses initial values."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.free_RVs))
    return view


def set_dim_lengths(model: Model, lengths: dict[str, TensorLike]) -> None:
    """For a model of our own making."""
    model._dim_lengths = lengths


def apply_to_log_densities(rewrite: NodeRewriter) -> NodeRewriter:
    """Apply a rewrite to the graphs that `model.logp` builds, and not to those of draws."""
    early_measurable_ir_rewrites_db.register(f"bayesops_{rewrite.__name__}", rewrite, "basic")
    return rewrite
