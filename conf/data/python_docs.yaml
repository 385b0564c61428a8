# @package _global_
# The start of the language reference that ships with Python, for help().
data:
  train_dir: builtin:python_docs
