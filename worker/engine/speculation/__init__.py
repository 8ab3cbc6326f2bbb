"""Guesses at a sequence's next tokens ride along in its step, and are kept where they are right."""
