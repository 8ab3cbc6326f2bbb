"""What models and back ends have in common. It imports no back end."""
