"""A `Strategy` decides when ranks combine their work, and a `StepListener` follows its steps."""
