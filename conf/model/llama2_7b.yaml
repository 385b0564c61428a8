# @package _global_
# Architecture only: the weights are randomly initialized from the seed, and nothing is downloaded.
model:
  model_config:
    model_type: llama
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096
    rope_theta: 10000.0
    rms_norm_eps: 1.0e-5
    bos_token_id: 1
    eos_token_id: 2
