"""A task of your own: ratings have an order, so the model is asked "more than N stars?"."""

from torch.nn.functional import binary_cross_entropy_with_logits

from loomtrain import CustomTask, Head, Loss, Metric


class Ordinal(CustomTask):
    head = Head.CLASSIFICATION
    problem_type = "multi_label_classification"  # each output is its own yes or no
    metrics = {"error": Metric("mean error in stars", "min")}

    def __init__(self, *args, stars=5):
        super().__init__(*args)
        self.outputs = [f"more than {number}" for number in range(1, stars)]
        self.target_size = stars - 1

    def example(self, row):
        stars = int(row["stars"])
        return self.text(
            row["text"], targets=[stars > number for number in range(1, self.target_size + 1)]
        )

    def loss(self, outputs, batch):
        losses = binary_cross_entropy_with_logits(
            outputs.float(), batch.targets, reduction="none"
        ).sum(1)
        error = ((outputs > 0).sum(1) - batch.targets.sum(1)).abs()
        return Loss.of(batch, losses, error=error)
