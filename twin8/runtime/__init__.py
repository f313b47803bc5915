"""Plans, and how every op and every pass of a layer is planned, cached and run."""
