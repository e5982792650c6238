"""Pure translation between `ModelRequest` and `Reply` and the wire format of each protocol."""
