# @package _global_
# Architecture only: the weights are randomly initialized from the seed, and nothing is downloaded.
model:
  model_config:
    model_type: mixtral
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    num_local_experts: 8
    num_experts_per_tok: 2
    output_router_logits: true  # turns the balance loss on
    router_aux_loss_coef: 0.01
    max_position_embeddings: 32768
    rope_theta: 1000000.0
    rms_norm_eps: 1.0e-5
    bos_token_id: 1
    eos_token_id: 2
