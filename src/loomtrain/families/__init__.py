"""Model families as data. Nothing here imports torch, and nothing outside asks for a family by name."""

FAMILIES = {  # by config.json's model_type
    "llama": "loomtrain.families.llama:LLAMA",
    "mistral": "loomtrain.families.mistral:MISTRAL",
    "bert": "loomtrain.families.bert:BERT",
    "roberta": "loomtrain.families.roberta:ROBERTA",
    "xlm-roberta": "loomtrain.families.roberta:XLM_ROBERTA",
}
