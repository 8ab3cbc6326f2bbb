"""The threads of a running worker. All of its work with Redis happens here."""
