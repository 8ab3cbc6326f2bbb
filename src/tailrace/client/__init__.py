"""The Python clients. Their public names are those that `tailrace` itself exports."""
