"""Reading untrusted values: JSON limits, schemas, input and arguments."""
