"""Models: `checkpoint` opens one, `loader` builds it, and `interface` is what the engine sees."""
