"""The reference consumer: a Flax decoder, a GRPO step and the loop for them."""
