"""Training and exporting inside the test's own process, and loading the result as the docs say."""

from pathlib import Path

import numpy as np
import peft
import transformers

from helpers.one_device import logits_of
from loomtrain.checkpoint.meta import TrainState
from loomtrain.data.batch import Sequence
from loomtrain.data.collate import collate
from loomtrain.interop.base_model import open_checkpoint
from loomtrain.interop.hf.export import export, export_adapter
from loomtrain.run.objective_state import set_up_objective
from loomtrain.run.restore import identity_of
from loomtrain.run.saving import Lineage, snapshot
from loomtrain.utils.storage import Folder


def checkpoint_of(run, steps=0, folder="checkpoint"):
    """Take that many steps, and save the weights."""
    set_up_objective(run, None, lambda: run.read_initial_weights)
    for step in range(steps):
        run.train_step.run(run.training_batch(step), step, run.learning_rate(step))
    run.train_step.wait_for_weights()

    lineage = Lineage(base=identity_of(run).model.base)
    saved = Folder(str(Path(folder).absolute()))
    weights = snapshot(run, TrainState(steps), lineage, with_optimizer=False)
    weights.write(saved, run.mesh.checkpoint)
    return open_checkpoint(saved)


def export_both(checkpoint, folder):
    """Write `model/`, and `adapter/` if there is one."""
    export(checkpoint, Path(folder, "model"))
    export_adapter(checkpoint, Path(folder, "adapter"))


def own_logits(run, tokens, types=None):
    """Return the logits of the run's own model at each of those tokens."""
    sequence = Sequence(np.array(tokens), np.zeros(len(tokens), int), types and np.array(types))
    return logits_at_labels(run, sequence)


def logits_at_labels(run, sequence):
    batch = collate([sequence], run.shape, run.device.torch_device)
    return logits_of(run, batch)[batch.labels != -100]


def load_model(auto_class, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = auto_class.from_pretrained(folder)
    return model, tokenizer


def load_adapter(auto_class, folder, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(f"{folder}/model_config.json")
    revision = peft.PeftConfig.from_pretrained(folder).revision
    model = auto_class.from_pretrained(
        base, revision=revision, config=config, ignore_mismatched_sizes=True
    )
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(model, folder)
    return model, tokenizer
