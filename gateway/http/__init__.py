"""HTTP that is common to all routes: access, connections, bodies, limits and paging."""
