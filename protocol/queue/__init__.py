"""Both ends of the queue in Redis: a gateway's `Producer`, and a worker's `Consumer`."""
