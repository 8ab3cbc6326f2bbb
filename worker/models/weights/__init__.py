"""Downloads a checkpoint's weights, and reads them."""
