"""Fine-tuning rows to tokens, with labels on the answers alone.

`reader` tells a row's form by its columns. Then, for each form:

    a conversation    `messages` parses it, and `template` writes it and finds its answers
    strings           `string_prompts` chooses how the prompt is written
    tokens            `tokenized_rows` takes them as they are

`prompts` reads the same rows up to their answers, for `predict`.

`encoder` turns the resulting text into tokens, and `exported_template` gives the trained model a
chat template that writes the same prompts.
"""
