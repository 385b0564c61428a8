"""Experts, context parallelism and ZeRO together with the other kinds."""

import json
import shutil

from helpers.layouts import assert_all_train_as_one_device, dpo, layout


def balanced(zoo, name):
    """With the balance loss on, and heavy enough to show in the routers' gradients."""
    folder = zoo.root / f"{name}-balanced"
    if not folder.exists():
        path = shutil.copytree(zoo.folder(name), folder) / "config.json"
        settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return zoo.config(name), f"model.pretrained={folder}"


def test_experts_and_long_contexts_on_four_ranks(zoo):
    last_of_one = *balanced(zoo, "mixtral+lm"), "data.global_batch_size=14"
    cases = [
        (last_of_one, layout(ep=2, micro=3)),
        (last_of_one, layout(ep=4, zero=3, recompute="full")),
        (last_of_one, layout(ep=2, cp=2, zero=2, portable=True)),
        (dpo(zoo), layout(cp=2, zero=3)),
        ((zoo.config("bert_classes"),), layout(cp=4)),  # one target in a text leaves most ranks none
    ]
    assert_all_train_as_one_device(4, cases)
