"""What users call: flex_attention, create_block_mask and explain."""
