"""The `portable` route: tiled ATen code, for any device and for any mod."""
