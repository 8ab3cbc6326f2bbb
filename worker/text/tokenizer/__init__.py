"""From text to token ids and back, with a client's text kept apart from a template's markers."""
