"""The wire contract of actserve. The messages and the service are in `actserve.v1`."""
