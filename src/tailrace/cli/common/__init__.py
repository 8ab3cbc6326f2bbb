"""What the commands share: flags, settings, exit statuses and safe printing."""
