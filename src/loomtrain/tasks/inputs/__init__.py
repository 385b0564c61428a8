"""From a row to the tokens that the model reads, whatever its labels are.

Training, `evaluate` and `predict` all take this step here. For the prompts of a model that
generates text, they take it in data/chat/.
"""
