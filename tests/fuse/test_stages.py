from bayesops.ops.rowwise import derivatives
from bayesops.ops.rowwise.listing import make_listing
from bayesops.ops.rowwise.stages import make_stages
from bayesops.ops.rowwise.steps import Builder


def test_a_gradient_lets_a_block_skip_the_branch_that_none_of_its_rows_takes():
    """As in the negative binomial, whose Poisson limit has a switch of its own."""
    builder = Builder()
    x, slope, scale = builder.add("double"), *(builder.add("parameter", detail=n) for n in (0, 1))
    is_limit = scale > 1e10
    log_rate = (scale * (slope * x).apply("exp")).apply("log")
    limit = (log_rate < -700).select(0, x * log_rate)
    result = is_limit.select(limit, slope * x)

    listing = make_listing(result, derivatives.gradient(result))
    always = [n for stage in make_stages(listing) if not stage.guard for n in stage.steps]
    assert {"exp", "log"} <= {step.name for step in listing.steps}
    assert {"exp", "log"}.isdisjoint(listing.steps[n].name for n in always)
