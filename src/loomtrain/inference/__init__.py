"""`loomtrain predict`: the exported model, run by `transformers` on rows that are read as training reads them."""
