"""One module for each area of kernels, whose `tune(trial)` times its choices side by side."""

import pkgutil


def areas():
    return [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]
