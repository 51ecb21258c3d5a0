"""What the tests need in order to run real jobs. tests/README.md says how to use it."""
