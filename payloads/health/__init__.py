"""What a store holds, what looks wrong, and which workers are to blame."""
