"""The torch back end: any device, any dtype. It defines what is right."""
