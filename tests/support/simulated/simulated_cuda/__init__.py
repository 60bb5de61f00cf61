"""The Python half of the simulated device. tests/support/simulated_device.py says what it is, and starts it."""
