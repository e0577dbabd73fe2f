"""`fast_attention` and `skip_padding`: only what a transformers model's masks show is computed."""
