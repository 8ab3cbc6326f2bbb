"""Moving blocks of state between a device, host memory and a folder."""
