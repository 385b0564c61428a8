# @package _global_
# The first part of the language reference that Python ships for help(). Nothing is downloaded.
data:
  train_dir: builtin:python_docs
