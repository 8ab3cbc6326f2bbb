"""From the URLs of a request's images to their bytes. Only workers look inside them."""
