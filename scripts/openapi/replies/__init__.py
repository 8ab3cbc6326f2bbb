"""The shapes of replies. Replies are built as plain dicts, which tests hold to these structs.

A field with a default may be absent.
"""
