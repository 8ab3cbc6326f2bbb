"""The console: a page that shows the fleet, and a playground."""
