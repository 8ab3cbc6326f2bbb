"""An operator's commands: `tailrace status`, `drain` and `dead`."""
