"""RoBERTa and XLM-RoBERTa: BERT with other names, heads and position ids."""

from dataclasses import replace

from loomtrain.families.bert import BERT, BODY
from loomtrain.families.family import Head

ROBERTA = replace(
    BERT,
    defaults=BERT.defaults | {"vocab_size": 50265, "pad_token_id": 1},
    classes={Head.LM: "RobertaForMaskedLM", Head.CLASSIFICATION: "RobertaForSequenceClassification"},
    prefix="roberta.",
    modules={
        **{ours: f"roberta.{theirs}" for ours, theirs in BODY.items()},
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        "head.output": "lm_head.decoder",
        "head.pooler": "classifier.dense",
        "head.classifier": "classifier.out_proj",
    },
    classifier_modules=("classifier",),
    lm_bias="lm_head.bias",
    lm_activation="gelu",
    pooler_dropout=True,
    positions_after_padding=True,
)
XLM_ROBERTA = replace(
    ROBERTA,
    defaults=BERT.defaults | {"pad_token_id": 1},
    classes={head: f"XLM{name}" for head, name in ROBERTA.classes.items()},
)
