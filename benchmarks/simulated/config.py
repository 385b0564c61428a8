"""A case as loomtrain's config, by the documented keys, which every checkout reads."""

import tempfile
from pathlib import Path

import yaml

import loomtrain
from simulated.cases import LEARNING_RATE, MAX_GRADIENT_NORM, Case


def config_of(case: Case) -> "loomtrain.Config":
    settings = {
        "model": {"model_config": case.model, "optim": {"name": "adamw", "lr": LEARNING_RATE}},
        "precision": {"type": "mixed_precision"},
        "distributed_strategy": {"zero_stage": 3} if case.ranks > 1 else {},
        "trainer": {
            "accelerator": "cuda",
            "devices": case.ranks,
            "max_steps": 100,
            "gradient_clip_val": MAX_GRADIENT_NORM,
        },
        "data": {
            "train_dir": "never-read",
            "seq_length": case.length,
            "micro_batch_size": case.sequences,
            "global_batch_size": 4 * case.sequences * case.ranks,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.yaml")
        path.write_text(yaml.safe_dump(settings))
        return loomtrain.load_config(path)
