"""What the `triton` routes of flex_attention and varlen_attn share."""
