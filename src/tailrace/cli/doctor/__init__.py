"""`tailrace doctor`: what would stop or slow `tailrace serve` on this machine."""
