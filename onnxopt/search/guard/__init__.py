"""The run-time test that keeps choices to the inputs for which they are fast and safe."""
