"""The store interface, in `base`, and one module for each back end."""
