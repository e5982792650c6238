"""Reading Python functions: signatures, annotations, docstrings and tool names."""
