# @package _global_
# Written by Databricks employees, CC BY-SA 3.0.
data:
  train_dir: hub:databricks/databricks-dolly-15k:train
  val_fraction: 0.02
