"""The journal as data and pure functions: state, reducer, scheduler, visibility and rendering. No I/O."""
