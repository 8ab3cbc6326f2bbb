-- Deletes a stored response. Returns 1 if there was one.
accounts.release(KEYS[2])
return call('UNLINK', KEYS[2])
