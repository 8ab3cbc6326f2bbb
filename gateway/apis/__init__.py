"""The APIs, each a pure translation: from a body to a job, and from events to a reply."""
