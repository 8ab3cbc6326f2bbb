"""The loader, and the layers over the kernel interface from which `families` are built."""
