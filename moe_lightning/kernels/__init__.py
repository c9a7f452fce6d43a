"""The arithmetic of a layer: each fast path beside the plain version that specifies it."""
