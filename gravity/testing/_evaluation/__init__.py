"""The parts of `evaluate_routing`."""
