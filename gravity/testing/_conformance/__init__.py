"""The parts of `StoreConformance`."""
