"""A run on one device, inside the test's own process."""

import numpy as np
import torch

from loomtrain import devices, load_config
from loomtrain.inputs import gather_inputs
from loomtrain.layout import Layout
from loomtrain.parallel.mesh import Mesh
from loomtrain.run import build
from loomtrain.verification import gradient_pieces


def inputs_of(path, *overrides):
    return gather_inputs(load_config(path, overrides))


def run_of(path, *overrides):
    config = load_config(path, overrides)
    run = build(config, gather_inputs(config), Mesh(Layout(), 0, devices.select(config)(0, 1, True), 1, 60))
    run.stepper.buckets.fill(run.read_first_weights)
    return run


def gradients_of(run, step=0):
    """The outcome, and the gradients under `transformers`' names."""
    outcome = run.stepper.gradients(run.training_batch(step), step)
    names = run.stepper.model.hugging_face_names
    return outcome, {names(piece.name)[0]: piece.tensor.clone() for piece in gradient_pieces(run)}


def logits_of(run, batch):
    model, architecture = run.stepper.model.eval(), run.inputs.task.architecture
    with torch.no_grad():
        out = model(
            range(architecture.layers),
            None,
            batch,
            run.mesh.device.attention(batch.lengths, architecture.causal, batch.grid),
        )
        return (
            out if torch.is_tensor(out) else torch.nn.functional.linear(out.hidden, out.output.weight, out.output.bias)
        )


def examples_of(run, step):
    """A step's examples as rows for the oracle, with the masks that were drawn for them."""
    task, rows = run.inputs.task, []
    for index in run.order.rows(step):
        [each] = task.sequences(run.inputs.train[index], (run.config.seed, run.order.epoch(step), index))
        row = {"input_ids": each.tokens.tolist()} | (
            {} if each.types is None else {"token_type_ids": each.types.tolist()}
        )
        if task.classifies:
            rows.append(row | {"label": task.classes[each.labels.max()]})
        else:
            rows.append(row | {"labels": np.roll(each.labels, task.architecture.causal).tolist()})
    return rows
