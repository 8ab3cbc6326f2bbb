"""The weights of routed experts: how they are stored, and which are kept on the device."""
