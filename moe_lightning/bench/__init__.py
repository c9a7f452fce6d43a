"""Speed and memory, beside the dense twin, the reference loop and transformers."""
