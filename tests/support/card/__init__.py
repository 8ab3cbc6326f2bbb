"""`make test-gpu`: checks a real card, and writes one report that is fit to send."""
