# @package _global_
# A randomly initialized Llama with about a million parameters, small enough to train on a laptop.
model:
  model_config:
    model_type: llama
    vocab_size: 2048
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048
    tie_word_embeddings: true
    bos_token_id: 1
    eos_token_id: 2
