"""ZeRO-2 and ZeRO-3, and batches that do not divide among the ranks."""

from helpers.layouts import assert_all_train_as_one_device, dpo, in_one_launch, layout, three_steps
from helpers.oracle import assert_identical

from loomtrain.collectives.backends import GlooCollectives
from loomtrain.parallel.zero import Zero3Bucket

ALIGN = "model_alignment_strategy"
LORA = f"{ALIGN}.peft.lora_rank=2"


def test_four_ranks_that_shard_gradients_or_weights_train_what_one_device_trains(zoo):
    tied, masked, classes = ((zoo.config(name),) for name in ("llama_tied", "bert_masked", "roberta_classes"))
    last_of_one = *tied, "data.global_batch_size=14"  # 29 rows
    cases = [
        (last_of_one, layout(zero=1, micro=3)),
        (last_of_one, layout(zero=2, micro=3)),
        (last_of_one, layout(zero=3, micro=3, recompute="full")),
        (last_of_one, layout(zero=3, micro=3, shard=2, portable=True)),
        (tied, layout(zero=1, shard=2)),
        (tied, layout(zero=3, pp=2, virtual_pp=2)),
        ((*tied, LORA), layout(zero=3, tp=2)),
        (masked, layout(zero=3, pp=2, recompute="selective")),
        (classes, layout(zero=2, tp=2, micro=5)),
    ]
    assert_all_train_as_one_device(4, cases)


def test_ranks_without_examples_keep_in_step_also_in_dpos_reference_pass(zoo):
    few = zoo.config("llama"), "data.global_batch_size=2"
    cases = [(dpo(zoo), layout(zero=3, micro=1)), ((*dpo(zoo), LORA), layout(zero=2)), (few, ()), (few, layout(zero=3))]
    assert_all_train_as_one_device(3, cases)


def watched(run, stop):
    """Also which units had their weights while each block computed, forward and backward."""
    seen = []

    def note(*_):
        held = [each for each in run.buckets.all if isinstance(each, Zero3Bucket) and each.is_gathered]
        seen.append(sorted({name[7] if "blocks" in (name := each.shards[0].name) else name[0] for each in held}))

    def around(module, inputs, output):
        note()
        if output.requires_grad:
            output.register_hook(note)

    for bucket in run.buckets.all:
        bucket.zero1 = GlooCollectives(bucket.data)  # as between hosts, where they run in the background
    for block in run.model.blocks.values():
        block.core.register_forward_hook(around)
    return three_steps(run, stop), ["".join(each) for each in seen[:8]]


def test_the_stage_changes_no_bit_of_one_micro_batch_and_the_next_block_is_gathered_early(zoo):
    """In bf16 and with dropout. Two ranks' sums have one order; clipping would bring in the order of the norm's."""
    words = (
        zoo.config("bert_classes"),
        "precision=mixed_precision",
        "model.dropout=0.1",
        "trainer.gradient_clip_val=null",
    )
    (first, _), *others = in_one_launch(2, [(*words, *layout(zero=stage, micro=6)) for stage in (1, 2, 3)], watched)
    for other, _ in others:
        assert_identical(other["last"], first["last"])
    assert others[1][1] == ["01", "12", "23", "3h", "23", "12", "01", "0e"]
