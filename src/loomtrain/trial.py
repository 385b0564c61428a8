"""Compiling ahead where only the real ranks can: a few steps, of which nothing is kept but the graphs."""

from loomtrain.config.derive import has_validation
from loomtrain.reference import blank_reference
from loomtrain.run import Run
from loomtrain.stop import Stop

_STEPS = 3  # the first makes the optimizer's state, so it is not like the rest


def trial(run: Run, stop: Stop) -> int:
    """Returns how many graphs the ranks met."""
    stepper = run.stepper
    stepper.buckets.fill(lambda piece: piece.tensor.zero_())
    scores_first = blank_reference(run)
    for step in range(_STEPS):
        run.set_learning_rate(step)
        stepper.update(stepper.gradients(run.training_batch(step), step, stop))
    stepper.parameter_norm()
    if has_validation(run.config) or scores_first:
        stepper.evaluate(run.training_batch(0), stop)  # every micro-batch has the same shape
    stop.beat(False)
    run.mesh.device.after_trial()
    return sum(run.mesh.hosts.collect(sum(run.mesh.device.graph_counts())))
