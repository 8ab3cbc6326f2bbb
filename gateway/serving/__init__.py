"""From the URLs of a request's pictures to their bytes. Only workers look inside them."""
