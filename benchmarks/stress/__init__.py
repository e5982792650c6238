"""Many conversations on a durable store, with model faults, cancellations and killed workers. It needs Linux.

    python -m benchmarks.stress sessions.db
    python -m benchmarks.stress postgresql://... --seconds 600 --conversations 1000

The main process simulates the model and the customers, and three workers run the team. The store must be empty.
"""
